"""Options that give an average further state. A row's name is its transform's, up to the dash."""

import gradtx as gtx
from tests.rows import Row

ROWS = {
    "average_params-sampled": Row(lambda h: gtx.average_params(gtx.sgd(0.1), h, start=1, every=2))
}

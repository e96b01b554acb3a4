"""The stage that projects parameters."""

import gradtx as gtx
from tests.rows import Row

ROWS = {
    "project_params": Row(
        lambda h: gtx.chain(
            gtx.sgd(0.1, 0.5),
            gtx.project_params(gtx.projection_box, -1.0, upper=1 + h, mask="*.bias"),
            gtx.project_params(gtx.projection_l1_ball, 10 * h, mask="fusion_model.*"),
            gtx.project_params(
                gtx.projection_l2_ball, gtx.linear_schedule(1 + h, 1.0, 4), mask="visual.w"
            ),
        ),
        compiled=True,
    ),
}

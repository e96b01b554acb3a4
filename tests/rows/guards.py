"""The guards against divergence."""

import gradtx as gtx
from tests.rows import Row, then_sgd

# Short warm-ups and low limits, so that the few steps of a generic test meet spikes.
ROWS = {
    "clip_spikes": Row(lambda h: then_sgd(gtx.clip_spikes(h, 1 - h, 2)), compiled=True),
    "skip_spikes": Row(lambda h: gtx.skip_spikes(gtx.adam(h), 5 * h, 1 - h, 2), compiled=True),
    "qk_clip": Row(
        lambda h: gtx.qk_clip(gtx.sgd(0.1, 0.5), 1, query="visual.w", threshold=h),
        inputs={"max_logits": {"": [0.4]}},
        compiled=True,
    ),
    "stable_adamw": Row(lambda h: gtx.stable_adamw(h, weight_decay=h, mask="*.w")),
    "scale_by_stable_adamw": Row(lambda h: then_sgd(gtx.scale_by_stable_adamw((h, 1 - h), h, h))),
}

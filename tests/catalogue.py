"""One row for each public transform. The generic tests run over all of them."""

import importlib
import pkgutil

import pytest

from gradtx.presets.preset import PRESETS
from tests import rows
from tests.ways import case

MODULES = [
    importlib.import_module(m.name) for m in pkgutil.iter_modules(rows.__path__, "tests.rows.")
]
ROWS = {name: row for module in MODULES for name, row in module.ROWS.items()}

#: Between them, these use each part of the machinery.
SAMPLE = (
    "adamw",  # Slots, counts and a mask.
    "clip_by_group_norm",  # A norm for each label.
    "accumulate",  # A gate on the count, and an input.
    "skip_nonfinite",  # A gate on the data.
    "transform",  # A user's functions of whole trees.
    "warmup_cosine_decay_schedule",
    "lamb",  # A norm for each leaf.
    "prodigy",  # Sums over all leaves, and shared state.
    "dpsgd",  # Gradients by example, and noise.
    "lookahead",  # A second set of weights.
    "adafactor",  # Statistics along axes.
    "soap",  # Matrices and decompositions.
    "sam",  # Further evaluations of the loss.
    "store_state",
    "project_params",
)
#: A preset is only a chain of other rows, so most presets are exhaustive.
every_row = pytest.mark.parametrize(
    "row",
    [case(row, id=name, usual=name in SAMPLE or name not in PRESETS) for name, row in ROWS.items()],
)
#: For costly tests of the machinery, rather than of each rule. The other rows are exhaustive.
sampled_rows = pytest.mark.parametrize(
    "row", [case(row, id=name, usual=name in SAMPLE) for name, row in ROWS.items()]
)

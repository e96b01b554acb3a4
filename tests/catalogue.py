"""One row for each public transform. The generic tests run over all of them."""

import importlib
import pkgutil

import pytest

from tests import rows

MODULES = [
    importlib.import_module(m.name) for m in pkgutil.iter_modules(rows.__path__, "tests.rows.")
]
ROWS = {name: row for module in MODULES for name, row in module.ROWS.items()}

every_row = pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)

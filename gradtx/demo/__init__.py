"""A small network on the digits, trained in every way: `python -m gradtx.demo`."""

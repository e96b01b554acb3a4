"""Tries the back ends on this machine's own device: `python -m gradtx.check`."""

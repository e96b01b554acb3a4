"""Callbacks for trainers. Each module imports its trainer, and gradtx itself imports none."""

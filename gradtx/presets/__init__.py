"""Whole optimizers. Each is only a chain."""

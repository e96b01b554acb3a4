"""Measurements of speed and memory, each interleaved with its peers in one run.

docs/performance.md has the main figures, and the machine that they and those in these docstrings
are from. A ratio is gradtx's median time divided by the baseline's.
"""

"""Measurements of speed and memory, each interleaved with its peers in one run."""

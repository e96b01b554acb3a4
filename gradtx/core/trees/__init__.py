"""Pytrees of parameters: their paths, names and layers, and arithmetic on them."""

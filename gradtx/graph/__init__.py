"""Graphs of tensor operations: their nodes, the tracer that records them, and their rewrites."""

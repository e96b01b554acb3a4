"""Graphs as Triton kernels, for CUDA and ROCm: one launch a pass, and one for scalar work."""

"""Graphs as machine code, compiled in this process by llvmlite."""

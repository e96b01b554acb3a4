"""Elementwise graphs as torch's multi-tensor operations, on any device and any layout."""

"""Elementwise tapes as torch's multi-tensor operations, on any device and any layout."""

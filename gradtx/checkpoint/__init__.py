"""Saving, loading and converting an optimizer, and carrying its state over to another chain."""

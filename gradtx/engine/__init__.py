"""Runs any chain in place, quickly. It knows no rule by name."""

"""Derivatives of a minimizer, by the implicit function theorem. It imports only from `core/`."""

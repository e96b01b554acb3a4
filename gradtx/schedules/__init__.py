"""Hyperparameters that change as training goes on."""

"""Where released pickles look for these classes."""

from gradtx.kit import chain, freeze, masked, partition

__all__ = ["chain", "freeze", "masked", "partition"]

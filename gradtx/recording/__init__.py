"""The graph of a whole step: how it is recorded and kept true, and what it tells."""

"""A chain's state: its schema, its first values, and all that happens to it between steps."""

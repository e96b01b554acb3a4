"""From a chain and some leaves to a list of stages, and the checks on that list."""

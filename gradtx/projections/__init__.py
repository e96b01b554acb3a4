"""The nearest point of a set to a tree, and the stage that keeps parameters in a set."""

"""Ways to run a graph on a table of tensors. They know no rule."""

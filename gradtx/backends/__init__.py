"""Ways to run a tape on a table of tensors. They know no rule."""

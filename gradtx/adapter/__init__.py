"""A chain as a `torch.optim.Optimizer`. There is no maths here."""

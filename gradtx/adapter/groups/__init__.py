"""The numbers in the parameter groups: `lr`, `betas`, `momentum`, `weight_decay`."""

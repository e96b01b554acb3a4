"""What every transform is made of: records, hyperparameters, paths, selectors and rules."""

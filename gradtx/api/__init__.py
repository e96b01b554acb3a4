"""What users call: transforms and rules, with the methods that run them."""

"""Calling a rule's methods on real tensors: on whole leaves, shards, matrices and trees."""

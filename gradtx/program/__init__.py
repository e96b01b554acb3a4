"""A step's graph, scheduled into scalar work and passes over memory."""

"""A step's graph, the questions that it answers, and its schedule of passes over memory."""

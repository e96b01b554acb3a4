"""The one definition of a step, and the way to run it directly."""

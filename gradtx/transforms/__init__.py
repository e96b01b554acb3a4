"""The maths, one family a file."""

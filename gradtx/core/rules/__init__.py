"""What a rule declares, reads and returns."""

"""`use_buffers=True`: averaging a module's buffers along with its parameters."""

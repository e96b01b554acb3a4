"""`inspect`: the next step, worked out directly and measured after each stage."""

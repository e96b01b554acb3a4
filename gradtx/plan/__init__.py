"""From a chain and some leaves to a Plan, and the interpreter that runs one plainly."""

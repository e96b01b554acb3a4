"""Runs a Plan in place: records its steps as tapes, and hands them to a back end."""

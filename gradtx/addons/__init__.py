"""What gradtx offers beyond torch's contract: wrap, branches, closures, steps inside backward."""

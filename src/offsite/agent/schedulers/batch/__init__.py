"""What batch schedulers have in common."""

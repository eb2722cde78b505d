"""A run's records: the folder that holds them, their defaults, and the ways to end."""

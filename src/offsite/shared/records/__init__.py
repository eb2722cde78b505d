"""A run's records: their types, and the folder that holds them."""

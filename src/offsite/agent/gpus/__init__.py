"""This host's GPUs: which there are, which are free, and who has claimed them."""

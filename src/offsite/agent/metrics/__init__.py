"""Reads the numbers that a job reports, from its logs and its files."""

"""Reads a run's metrics on its host, so that only the numbers travel."""

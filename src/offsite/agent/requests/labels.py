"""Requests that change a run's tags and note."""

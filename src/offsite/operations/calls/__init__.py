"""Runs Python functions as runs: pickles and launches the calls, follows them, and reads their outcomes."""

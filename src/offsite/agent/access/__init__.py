"""Commands and connections inside a live run."""

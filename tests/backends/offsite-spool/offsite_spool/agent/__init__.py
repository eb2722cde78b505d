"""The part that runs on the host: Python 3.6, and only the standard library."""

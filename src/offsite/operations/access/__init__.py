"""Shells, commands and forwarded ports inside runs."""

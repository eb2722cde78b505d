"""Requests for runs that wait for other runs, and take their results."""

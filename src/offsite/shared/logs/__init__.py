"""Reads a job's log."""

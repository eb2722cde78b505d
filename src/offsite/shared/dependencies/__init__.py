"""Reads a project's dependency files."""

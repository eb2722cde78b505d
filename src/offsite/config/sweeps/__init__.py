"""Sweep files and grids."""

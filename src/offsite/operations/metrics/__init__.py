"""Reads the numbers that runs report, and ranks and compares runs by them."""

"""Reads the numbers that a job reports, from its logs and its files. Hosts do this, and so do pulled folders."""

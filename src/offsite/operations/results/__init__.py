"""Brings a run's files to this machine, or to another host."""

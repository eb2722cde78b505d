"""Copies of a run in an object store, from which it can be read when its machine is gone."""

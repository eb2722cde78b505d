"""Tells what state a run is in, stops it, and records its end."""

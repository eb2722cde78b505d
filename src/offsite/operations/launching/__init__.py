"""Chooses hosts, starts runs there, and carries them on."""

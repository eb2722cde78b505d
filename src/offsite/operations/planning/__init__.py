"""Turns what the user asked for into a checked job. Contacts no host."""

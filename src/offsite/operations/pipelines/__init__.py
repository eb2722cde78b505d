"""Named lists of steps."""

"""Private. Runs on the target: standard library only, Python 3.6 or later, and no import from above."""

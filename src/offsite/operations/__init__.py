"""Private. What the client does with runs: launch, find, follow, stop, resume and bring home."""

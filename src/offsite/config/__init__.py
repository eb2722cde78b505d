"""Private. Turns files and flags into a Job and a Target."""

"""The types of what the agent answers."""

"""What a client may ask of the agent: each function that is marked with `@request`."""

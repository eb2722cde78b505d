"""What a client may ask of the agent: the request `module.function` calls `function(session, **args)`."""

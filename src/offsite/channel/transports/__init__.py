"""How bytes reach the agent."""

"""Private. One folder for each kind of target. Its `agent` folder is sent to hosts with the agent."""

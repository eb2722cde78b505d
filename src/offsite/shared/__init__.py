"""Private. What both the client and the agent use: standard library only, and Python 3.6 or later."""

"""Private. The live view: `poller` asks the hosts, and `app` shows the answers."""

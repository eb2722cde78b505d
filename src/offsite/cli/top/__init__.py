"""Private. The live view: `poller` asks the hosts, `panels` words the answers, and `app` lays them out."""

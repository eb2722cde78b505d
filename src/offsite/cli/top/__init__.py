"""Private. The live view: `feed` asks the hosts, `panels` words the answers, and `app` lays them out."""

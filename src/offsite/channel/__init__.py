"""Private. The way to a host: ssh, the framed connection, transfers and tunnels."""

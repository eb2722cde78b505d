"""What a launch sends: code, data and packages."""

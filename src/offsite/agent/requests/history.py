"""What a run was made from, for a pulled folder, `diff` and `rerun`."""

"""Run your training command, unchanged, on any GPUs you can reach."""

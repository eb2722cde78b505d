"""What a run has made: its results and its checkpoints."""

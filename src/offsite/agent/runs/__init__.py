"""What a run has on its host beside its records."""

"""Object stores, and how a run's backup is laid out in one."""

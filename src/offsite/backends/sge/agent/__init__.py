"""The part that runs on the cluster."""

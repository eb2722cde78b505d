"""Runs a pipeline's steps in order, or queues them."""

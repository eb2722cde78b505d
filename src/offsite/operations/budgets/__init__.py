"""Adds up what a project has spent, and keeps launches within its budgets."""

"""Reads and fills a job's command."""

"""Finds, follows, stops and removes a project's runs."""

"""The tools that install a project's dependencies."""

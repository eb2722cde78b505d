"""offsite beside its alternatives, in the lab. scripts/benchmark runs it, and docs/performance.md explains it."""

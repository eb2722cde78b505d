"""offsite beside its alternatives, in the tests' lab. scripts/benchmark runs it, and docs/performance.md explains it."""

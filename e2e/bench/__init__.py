"""Benchmarks of a release binary. Run one from `e2e/`, as in `python -m bench.performance --help`."""

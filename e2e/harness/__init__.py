"""Runs Eddyline and the services that it needs as real processes on loopback, for the tests and the benchmarks."""

"""A long run of a cluster under kills. `run` starts it."""

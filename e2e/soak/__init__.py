"""A long test that keeps killing the nodes of a cluster under load. `e2e/soak/run` starts it."""

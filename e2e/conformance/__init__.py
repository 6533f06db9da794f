"""Runs SQL on PostgreSQL and on Eddyline, and compares the answers."""

"""Seeded random tables and queries, on which Eddyline must give the answers that DuckDB gives."""

"""DuckDB in this process, with the same tables in its own format and in the same order."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import duckdb
import pyarrow as pa

from bench import tables
from bench.report import progress
from bench.section import Setup
from bench.tables import Table

# This limit fits the largest table.
# DuckDB's default, 80% of memory, would push the other engines' tables out of the page cache.
MEMORY_LIMIT = "6GiB"

_NAMES = {name: name for name in tables.SPECS}


@dataclass(frozen=True)
class DuckDb:
    """Runs queries on one DuckDB connection. It implements `timing.Variant`."""

    connection: duckdb.DuckDBPyConnection

    def fetch(self, sql: str, *parameters: object) -> pa.Table:
        return self.connection.sql(sql.format_map(_NAMES), params=parameters or None).to_arrow_table()

    def run(self, sql: str) -> None:
        self.fetch(sql)

    def variants(self) -> dict[str, "DuckDb"]:
        """Returns two variants: DuckDB's defaults, and one that reads lazily for a LIMIT above the default of 50."""
        lazy = self.connection.cursor()
        lazy.execute("SET SESSION late_materialization_max_rows = 1_000_000; SET enable_progress_bar = false")
        return {"defaults": self, "open gate": DuckDb(lazy)}


@contextmanager
def opened(setup: Setup) -> Iterator[DuckDb]:
    with _connect(loaded_file(setup), read_only=True) as connection:
        yield DuckDb(connection)


def loaded_file(setup: Setup) -> Path:
    """Returns a DuckDB file with every table loaded. It is kept for later runs of the same DuckDB release."""
    directory = tables.kept_path(setup, f"duckdb-{duckdb.__version__}")
    path, partial = directory / "bench.duckdb", directory / "partial.duckdb"
    if path.exists():
        return path
    directory.mkdir(parents=True, exist_ok=True)
    with _connect(partial, read_only=False) as connection:
        for table in tables.all_tables(setup).values():
            progress(f"Loading {table.name} into DuckDB")
            _load(connection, table)
        connection.execute("CHECKPOINT")
    return partial.replace(path)


def _connect(path: Path, read_only: bool) -> duckdb.DuckDBPyConnection:
    connection = duckdb.connect(path, read_only, {"memory_limit": MEMORY_LIMIT, "autoinstall_known_extensions": False})
    # The progress bar would go to standard output, which is reserved for the report.
    connection.execute("SET enable_progress_bar = false")
    return connection


def _load(connection: duckdb.DuckDBPyConnection, table: Table) -> None:
    """Loads the table into DuckDB. If it has a primary key, only the newest version of each key is loaded."""
    rows = "FROM read_parquet($1)"
    for number in range(2, len(table.files) + 1):
        newer = f"read_parquet(${number})"
        rows = f"FROM ({rows}) ANTI JOIN {newer} USING ({', '.join(table.primary_key)}) UNION ALL FROM {newer}"
    connection.execute(
        f"CREATE OR REPLACE TABLE {table.name} AS FROM ({rows}) ORDER BY {', '.join(table.sort_key)}",
        [str(file) for file in table.files],
    )

"""DuckDB in this process, with the same tables in its own format and in the same order."""

from collections.abc import Iterable, Iterator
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
# The name of a variant.
OPEN_GATE = "open gate"


@dataclass(frozen=True)
class DuckDb:
    """Runs queries on one DuckDB connection. It implements `timing.Variant`."""

    connection: duckdb.DuckDBPyConnection

    def fetch(self, sql: str, *parameters: object) -> pa.Table:
        return self.connection.sql(tables.named(sql), params=parameters or None).to_arrow_table()

    def run(self, sql: str) -> None:
        self.fetch(sql)

    def variants(self) -> dict[str, "DuckDb"]:
        """Returns two variants: DuckDB's defaults, and one that reads lazily for a LIMIT above the default of 50."""
        lazy = self.connection.cursor()
        lazy.execute("SET SESSION late_materialization_max_rows = 1_000_000; SET enable_progress_bar = false")
        return {"defaults": self, OPEN_GATE: DuckDb(lazy)}


@contextmanager
def opened(setup: Setup, names: Iterable[str]) -> Iterator[DuckDb]:
    """With at least these tables. They stay in the work folder for later runs of the same DuckDB release."""
    path = tables.kept_path(setup, f"duckdb-{duckdb.__version__}") / "tables.duckdb"
    path.parent.mkdir(parents=True, exist_ok=True)
    with _connect(path) as connection:
        present = {name for (name,) in connection.execute("SHOW TABLES").fetchall()}
        for table in (tables.table(setup, name) for name in names if name not in present):
            progress(f"Loading {table.name} into DuckDB")
            connection.execute(f"CREATE TABLE {table.name} AS {_rows(table)} ORDER BY {', '.join(table.sort_key)}")
            connection.execute("CHECKPOINT")
    with _connect(path, read_only=True) as connection:
        yield DuckDb(connection)


@contextmanager
def on_files(table: Table) -> Iterator[DuckDb]:
    """Reads the generated files in place, which is enough to check answers."""
    with _connect(":memory:") as connection:
        connection.execute(f"CREATE VIEW {table.name} AS {_rows(table)}")
        yield DuckDb(connection)


@contextmanager
def on_rows(name: str, rows: pa.Table) -> Iterator[DuckDb]:
    with _connect(":memory:") as connection:
        connection.register(name, rows)
        yield DuckDb(connection)


def _connect(path: Path | str, read_only: bool = False) -> duckdb.DuckDBPyConnection:
    connection = duckdb.connect(path, read_only, {"memory_limit": MEMORY_LIMIT, "autoinstall_known_extensions": False})
    # The progress bar would go to standard output, which is reserved for the report.
    connection.execute("SET enable_progress_bar = false")
    connection.execute("SET GLOBAL TimeZone = 'UTC'")
    return connection


def _rows(table: Table) -> str:
    """DuckDB keeps no old versions of a key, so it gets only the newest."""
    first, *later = (f"read_parquet({duckdb.ConstantExpression(str(file))})" for file in table.files)
    rows = f"FROM {first}"
    for newer in later:
        rows = f"FROM ({rows}) ANTI JOIN {newer} USING ({', '.join(table.primary_key)}) UNION ALL FROM {newer}"
    # Times are kept in UTC without a zone, on which its date functions are several times as fast.
    columns = (
        f"{column['name']}::TIMESTAMP AS {column['name']}" if column["type"] == "timestamp" else column["name"]
        for column in table.spec["columns"]
    )
    return f"SELECT {', '.join(columns)} FROM ({rows})"

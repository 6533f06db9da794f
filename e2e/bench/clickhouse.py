"""Runs ClickHouse in this process, with Eddyline's tables and sort keys, in variants of which the fastest counts."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

import pyarrow as pa
from chdb.session import Session

from bench import tables
from bench.report import progress
from bench.section import Setup
from bench.tables import Table
from harness.waiting import wait_until

DEFAULTS = "defaults"
MINMAX = "minmax index"
PARQUET = "Eddyline's files"

# Maps Eddyline's types to ClickHouse's. Inferred types would all be Nullable, which slows ClickHouse down.
TYPES = {
    "bool": "Bool",
    "int32": "Int32",
    "int64": "Int64",
    "float64": "Float64",
    "date": "Date32",
    "timestamp": "DateTime64(6, 'UTC')",
    "string": "String",
    "json": "String",
}
# What the Top-N queries sort by first, other than a table's own sort key.
INDEXED_COLUMNS = {
    "reviews": ["helpful_votes", "customer_id", "star_rating", "product_title"],
    "latest_reviews": ["helpful_votes"],
    "hits": ["event_time", "n6", "s4"],
    "logs": ["duration_ms"],
}
# By default the index serves only a LIMIT of up to 1,000.
INDEX_SETTINGS = {"query_plan_max_limit_for_top_k_optimization": 0}
# Makes ClickHouse delete a merge's inputs at once.
# By default it waits eight minutes, so the deletion could happen during a timed run.
PROMPT_CLEANUP = {
    "old_parts_lifetime": 0,
    "cleanup_delay_period": 1,
    "max_cleanup_delay_period": 1,
    "cleanup_delay_period_random_add": 0,
}


@dataclass(frozen=True)
class ClickHouse:
    """Runs queries on ClickHouse with one choice of tables and settings. It implements `timing.Variant`."""

    session: Session
    # Maps each table's name to the SQL that follows FROM to read that table.
    sources: Mapping[str, str]
    settings: Mapping[str, int] = field(default_factory=dict)

    def fetch(self, sql: str) -> pa.Table:
        answer = pa.ipc.open_stream(self.session.query(self._statement(sql), "ArrowStream").bytes()).read_all()
        return pa.table([_with_instants(column) for column in answer.columns], names=answer.column_names)

    def run(self, sql: str) -> None:
        self.session.query(self._statement(sql), "JSONEachRow")

    def _statement(self, sql: str) -> str:
        statement = sql.format_map(self.sources)
        if not self.settings:
            return statement
        return f"{statement}{',' if ' SETTINGS ' in sql else ' SETTINGS'} {_assignments(self.settings)}"


@contextmanager
def variants(setup: Setup, parquet_files: Mapping[str, list[Path]]) -> Iterator[dict[str, ClickHouse]]:
    """`parquet_files` has Eddyline's files of each table that is needed."""
    all_tables = [tables.table(setup, name) for name in parquet_files]
    with loaded(setup, all_tables) as session:
        plain = {table.name: _source(table.name, table) for table in all_tables}
        indexed = {t.name: _source(_indexed_name(t), t) for t in all_tables if t.name in INDEXED_COLUMNS}
        files = {table.name: _file_source(parquet_files[table.name], table) for table in all_tables}
        yield {
            DEFAULTS: ClickHouse(session, plain),
            MINMAX: ClickHouse(session, plain | indexed, INDEX_SETTINGS),
            PARQUET: ClickHouse(session, files),
        }


@contextmanager
def loaded(setup: Setup, needed: Iterable[Table]) -> Iterator[Session]:
    """Each table is one merged part. It stays in the work folder for later runs of the same ClickHouse release."""
    with _session(setup) as session:
        for table in needed:
            if not _exists(session, table.name):
                progress(f"Loading {table.name} into ClickHouse")
                _load_draft(session, table)
                _publish_draft(session, table.name)
            if table.name in INDEXED_COLUMNS and not _exists(session, _indexed_name(table)):
                _index_draft(session, table)
                _publish_draft(session, _indexed_name(table))
        yield session


def stored_bytes(setup: Setup, table: Table) -> int:
    """At default settings."""
    with loaded(setup, [table]) as session:
        return _stored_bytes(session, table.name)


def zstd_stored_bytes(setup: Setup, table: Table) -> int:
    """Returns the size of the table with ZSTD(1) on every column. The size is saved, and that copy is dropped."""
    figure = tables.kept_path(setup, f"clickhouse-{version('chdb-core')}-zstd-bytes-{table.name}")
    if not figure.exists():
        progress(f"Loading {table.name} into ClickHouse with ZSTD(1)")
        partial = figure.with_name(f"{figure.name}.partial")
        with _session(setup) as session:
            _load_draft(session, table, codec=" CODEC(ZSTD(1))")
            partial.write_text(str(_stored_bytes(session, "draft")))
            session.query("DROP TABLE draft SYNC")
        partial.replace(figure)
    return int(figure.read_text())


def columns(table: Table, codec: str = "") -> str:
    return ", ".join(f"{column['name']} {TYPES[column['type']]}{codec}" for column in table.spec["columns"])


@contextmanager
def _session(setup: Setup) -> Iterator[Session]:
    with Session(str(tables.kept_path(setup, f"clickhouse-{version('chdb-core')}"))) as session:
        session.query("CREATE DATABASE IF NOT EXISTS bench")
        session.query("USE bench")
        yield session


def _load_draft(session: Session, table: Table, codec: str = "") -> None:
    """Loads the table under the name `draft`. It gets its real name later, so an interrupted load is never reused."""
    engine = "ReplacingMergeTree" if table.primary_key else "MergeTree"
    session.query("DROP TABLE IF EXISTS draft SYNC")
    session.query(
        f"CREATE TABLE draft ({columns(table, codec)}) ENGINE = {engine} ORDER BY ({', '.join(table.sort_key)}) "
        f"SETTINGS {_assignments(PROMPT_CLEANUP)}"
    )
    for file in table.files:
        session.query(f"INSERT INTO draft SELECT * FROM {_file_source([file], table)}")
    session.query("OPTIMIZE TABLE draft FINAL SETTINGS optimize_throw_if_noop = 1")


def _index_draft(session: Session, table: Table) -> None:
    """Clones the table as `draft`, and adds a minmax index to the clone.

    A clone consists of hard links, so it takes no extra room on disk or in the page cache.
    """
    session.query("DROP TABLE IF EXISTS draft SYNC")
    session.query(f"CREATE TABLE draft CLONE AS {table.name}")
    for column in INDEXED_COLUMNS[table.name]:
        session.query(f"ALTER TABLE draft ADD INDEX by_{column} {column} TYPE minmax GRANULARITY 1")
        session.query(f"ALTER TABLE draft MATERIALIZE INDEX by_{column} SETTINGS mutations_sync = 1")


def _indexed_name(table: Table) -> str:
    """Names the columns, so that a kept table with other indexes is not reused."""
    return f"{table.name}_by_{'_'.join(INDEXED_COLUMNS[table.name])}"


def _publish_draft(session: Session, name: str) -> None:
    inputs = "SELECT count() FROM system.parts WHERE table = 'draft' AND NOT active"
    wait_until(lambda: _number(session, inputs) == 0, "ClickHouse to remove merged parts", timeout=600)
    session.query(f"RENAME TABLE draft TO {name}")


def _with_instants(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """ClickHouse sends a `DateTime`, as from `toStartOfHour`, as `uint32` seconds. No other result has that type."""
    return column.cast(pa.int64()).cast(pa.timestamp("s")) if column.type == pa.uint32() else column


def _source(name: str, table: Table) -> str:
    return f"{name} FINAL" if table.primary_key else name


def _file_source(paths: list[Path], table: Table) -> str:
    names = ",".join(path.name for path in paths)
    pattern = paths[0].parent / (names if len(paths) == 1 else f"{{{names}}}")
    return f"file({_literal(str(pattern))}, Parquet, {_literal(columns(table))})"


def _assignments(settings: Mapping[str, int]) -> str:
    return ", ".join(f"{name} = {value}" for name, value in settings.items())


def _literal(text: str) -> str:
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"


def _exists(session: Session, name: str) -> bool:
    return _number(session, f"EXISTS TABLE {name}") == 1


def _stored_bytes(session: Session, name: str) -> int:
    return _number(session, f"SELECT total_bytes FROM system.tables WHERE database = 'bench' AND name = '{name}'")


def _number(session: Session, sql: str) -> int:
    return int(session.query(sql, "TSV").bytes())

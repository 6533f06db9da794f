"""ClickHouse inserts to compare Eddyline's appends with. They go to a MergeTree, and are on disk when they return."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from chdb.session import Session

from bench.clickhouse import columns
from bench.tables import Table


class DurableTable:
    """An empty table with the columns and the sort key of a generated one, and a session for each writer."""

    def __init__(self, sessions: list[Session], table: Table) -> None:
        self._name = table.name
        self._session = sessions[0]
        self.writers: list[Callable[[str], object]] = [session.query for session in sessions]
        self._session.query(
            f"CREATE TABLE {table.name} ({columns(table)}) ENGINE = MergeTree ORDER BY ({', '.join(table.sort_key)}) "
            "SETTINGS fsync_after_insert = 1, fsync_part_directory = 1"
        )
        for session in sessions:
            # An asynchronous insert waits for a timer. With so few writers, that would only slow ClickHouse down.
            session.query("SET async_insert = 0")

    def rows(self) -> int:
        return self._number(f"SELECT count() FROM {self._name}")

    def parts(self) -> int:
        return self._number(f"SELECT count() FROM system.parts WHERE table = '{self._name}' AND active")

    def _number(self, sql: str) -> int:
        return int(self._session.query(sql, "CSV").bytes())


def insert(table: str, ndjson: bytes) -> str:
    """The statement for one of the `writers`."""
    return f"INSERT INTO {table} FORMAT JSONEachRow\n{ndjson.decode()}"


@contextmanager
def durable_table(directory: Path, table: Table, writers: int) -> Iterator[DurableTable]:
    """A process can have only one directory open in chdb, so no other session may exist meanwhile."""
    with ExitStack() as stack:
        sessions = [stack.enter_context(Session(str(directory))) for _ in range(writers)]
        sessions[0].query("CREATE DATABASE bench")
        for session in sessions:
            session.query("USE bench")
        yield DurableTable(sessions, table)

"""ClickHouse inserts to compare Eddyline's appends with. They go to a MergeTree, and are on disk when they return."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from chdb.session import Session

from bench.clickhouse import TYPES
from bench.tables import REVIEWS_SPEC


class DurableReviews:
    """An empty table with the columns and the sort key of `reviews`, and a session for each writer."""

    def __init__(self, sessions: list[Session]) -> None:
        self._session = sessions[0]
        self.writers: list[Callable[[str], object]] = [session.query for session in sessions]
        columns = ", ".join(f"{column['name']} {TYPES[column['type']]}" for column in REVIEWS_SPEC["columns"])
        self._session.query(
            f"CREATE TABLE reviews ({columns}) ENGINE = MergeTree ORDER BY ({', '.join(REVIEWS_SPEC['clusterBy'])}) "
            "SETTINGS fsync_after_insert = 1, fsync_part_directory = 1"
        )
        for session in sessions:
            # An asynchronous insert waits for a timer. With so few writers, that would only slow ClickHouse down.
            session.query("SET async_insert = 0")

    def rows(self) -> int:
        return self._number("SELECT count() FROM reviews")

    def parts(self) -> int:
        return self._number("SELECT count() FROM system.parts WHERE table = 'reviews' AND active")

    def _number(self, sql: str) -> int:
        return int(self._session.query(sql, "CSV").bytes())


def insert(ndjson: bytes) -> str:
    """Returns the INSERT statement for these rows, to be passed to one of `DurableReviews.writers`."""
    return f"INSERT INTO reviews FORMAT JSONEachRow\n{ndjson.decode()}"


@contextmanager
def durable_reviews(directory: Path, writers: int) -> Iterator[DurableReviews]:
    """Yields a `DurableReviews` table that is stored in `directory`.

    No other chdb session may be open meanwhile, because chdb lets a process open only one directory.
    """
    with ExitStack() as stack:
        sessions = [stack.enter_context(Session(str(directory))) for _ in range(writers)]
        sessions[0].query("CREATE DATABASE bench")
        for session in sessions:
            session.query("USE bench")
        yield DurableReviews(sessions)

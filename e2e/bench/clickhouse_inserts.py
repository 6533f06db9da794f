"""ClickHouse as the peer for writes: MergeTree inserts that are on the disk when they return."""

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
            # An asynchronous insert would wait for a timer, which only slows so few writers down.
            session.query("SET async_insert = 0")

    def rows(self) -> int:
        return self._number("SELECT count() FROM reviews")

    def parts(self) -> int:
        return self._number("SELECT count() FROM system.parts WHERE table = 'reviews' AND active")

    def _number(self, sql: str) -> int:
        return int(self._session.query(sql, "CSV").bytes())


def insert(ndjson: bytes) -> str:
    """The statement for one of the `writers`."""
    return f"INSERT INTO reviews FORMAT JSONEachRow\n{ndjson.decode()}"


@contextmanager
def durable_reviews(directory: Path, writers: int) -> Iterator[DurableReviews]:
    """A process can have only one directory open in chdb, so no other session may exist meanwhile."""
    with ExitStack() as stack:
        sessions = [stack.enter_context(Session(str(directory))) for _ in range(writers)]
        sessions[0].query("CREATE DATABASE bench")
        for session in sessions:
            session.query("USE bench")
        yield DurableReviews(sessions)

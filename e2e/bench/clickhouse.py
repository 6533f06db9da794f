"""The peer: ClickHouse in this process, at its default settings, on a MergeTree table."""

import hashlib
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

from chdb.session import Session

from bench.answers import Answer
from harness.waiting import wait_until

# Inference would make every column Nullable, which slows ClickHouse down.
COLUMNS = """
    review_id Int64, review_date Date32, customer_id Int64, product_id Int64, product_category String,
    star_rating Int32, helpful_votes Int32, verified_purchase Bool,
    product_title String, review_headline String, review_body String
"""


class ClickHouse:
    def __init__(self, session: Session) -> None:
        self._session = session

    def query(self, sql: str) -> Answer:
        start = time.perf_counter()
        reply = self._session.query(sql, "JSONEachRow").bytes()
        seconds = time.perf_counter() - start
        return Answer([tuple(json.loads(line).values()) for line in reply.splitlines()], seconds)

    def version(self) -> str:
        return f"ClickHouse {self.query('SELECT version()').rows[0][0]} (chdb {version('chdb')})"

    def stored_bytes(self) -> int:
        sql = "SELECT total_bytes FROM system.tables WHERE database = currentDatabase() AND name = 'reviews'"
        return int(self.query(sql).rows[0][0])


@contextmanager
def with_reviews(work_dir: Path, reviews: Path) -> Iterator[ClickHouse]:
    """A ClickHouse whose table `reviews` has the file's rows in one merged part.

    The table stays in `work_dir`, and serves later calls with the same file contents and ClickHouse release.
    """
    with reviews.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()[:16]
    with Session(str(work_dir / f"clickhouse-{version('chdb-core')}-{digest}")) as session:
        session.query("CREATE DATABASE IF NOT EXISTS bench")
        session.query("USE bench")
        clickhouse = ClickHouse(session)
        if clickhouse.query("EXISTS TABLE reviews").rows == [(0,)]:
            _load(session, reviews)
        _remove_merged_parts(session)
        yield clickhouse


def _load(session: Session, reviews: Path) -> None:
    # The table gets its name last, so an interrupted load is never reused.
    session.query("DROP TABLE IF EXISTS loading SYNC")
    # No sort key, like the table that `eddyline load --create` makes.
    session.query(f"CREATE TABLE loading ({COLUMNS}) ENGINE = MergeTree ORDER BY tuple()")
    session.query("INSERT INTO loading SELECT * FROM file({path:String}, Parquet)", params={"path": str(reviews)})
    session.query("OPTIMIZE TABLE loading FINAL")
    session.query("RENAME TABLE loading TO reviews")


def _remove_merged_parts(session: Session) -> None:
    """By default a merge's inputs stay for eight minutes, and their deletion could fall into a timed run."""
    inputs = "SELECT name FROM system.parts WHERE table = 'reviews' AND NOT active"
    session.query("SYSTEM WAIT LOADING PARTS reviews")
    session.query("ALTER TABLE reviews MODIFY SETTING old_parts_lifetime = 0")
    wait_until(lambda: not session.query(inputs).bytes(), "ClickHouse to remove merged parts", timeout=600)
    session.query("ALTER TABLE reviews RESET SETTING old_parts_lifetime")

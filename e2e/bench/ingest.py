"""Times writes to an embedded node: single rows, full-speed ingest, and ingest while queries run.

The first two are compared with ClickHouse, which has fsync on.
"""

import os
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from bench import eddyline, scratch, streaming, tables
from bench.appends import ARROW, NDJSON, append, arrow_body, batches, connections, ndjson_bodies, timed, write_all
from bench.clickhouse_inserts import durable_reviews, insert
from bench.measured import check_rows, measure, milliseconds, percentile
from bench.report import MIB, progress, table
from bench.section import Section, Setup, Target
from harness.client import Client as Api
from harness.node import Node
from harness.waiting import wait_until

SINGLE_APPENDS = 500
WARM_UP_APPENDS = 10
SINGLE_GAIN = 5

# The share of `reviews` to ingest. It is large enough that merges begin, and that `BACKLOG_BYTES` is small beside it.
SHARE_OF_REVIEWS = 0.3
WRITERS = 4
ROWS_PER_APPEND = 1_000
# How much may still be unconverted when the clock stops. It is the default size of one fragment, because the open
# fragment's rows stay unconverted however fast conversion is.
BACKLOG_BYTES = 64 * MIB
SUSTAINED_GAIN = 2


@dataclass(frozen=True)
class Sustained:
    rows: int
    acknowledged_seconds: float
    # The time until all rows were acknowledged and, for Eddyline, the backlog was down to `BACKLOG_BYTES`.
    seconds: float
    backlog: str

    @property
    def rate(self) -> float:
        return self.rows / self.seconds


def run(setup: Setup) -> Section:
    reviews = scratch.fewer_reviews(setup, SHARE_OF_REVIEWS)
    with scratch.directory(setup, "ingest") as directory:
        single, single_target = _single_rows(setup, directory / "single", reviews)
        sustained, sustained_target, rate = _sustained(setup, directory / "sustained", reviews)
        live, live_target = streaming.top_n(setup, directory / "streaming", rate / 2, WRITERS, ROWS_PER_APPEND)
    return Section("Ingest", f"{single}\n\n{sustained}\n\n{live}", [single_target, sustained_target, live_target])


def _single_rows(setup: Setup, directory: Path, reviews: Path) -> tuple[str, Target]:
    progress("Timing one-row appends")
    bodies = ndjson_bodies(list(batches(reviews, 1, WARM_UP_APPENDS + setup.scaled(SINGLE_APPENDS, least=20))))
    # ClickHouse is timed last, so that its merges do not compete for the disk with Eddyline or the bare writes.
    with Node(setup.binary, directory / "eddyline") as node, connections(node.url, 1) as writers:
        api = Api(node.url)
        api.put_table("reviews", tables.REVIEWS_SPEC)
        ours = write_all(writers, [append("reviews", NDJSON, body) for body in bodies])[WARM_UP_APPENDS:]
        check_rows("Eddyline's table", api.count("reviews"), len(bodies))
    bare = _bare_writes(directory / "bare", bodies)[WARM_UP_APPENDS:]
    with durable_reviews(directory / "clickhouse", 1) as clickhouse:
        theirs = write_all(clickhouse.writers, [insert(body) for body in bodies])[WARM_UP_APPENDS:]
        check_rows("ClickHouse's table", clickhouse.rows(), len(bodies))

    rows = (
        [name, milliseconds(median(seconds)), milliseconds(percentile(seconds, 99))]
        for name, seconds in (("Eddyline", ours), ("ClickHouse", theirs), ("Bare `write` and `fdatasync`", bare))
    )
    markdown = (
        f"{table(['One durable row', 'Median', 'p99'], rows, '--:')}\n\n"
        f"{len(ours):,} reviews as NDJSON from one writer: to Eddyline over HTTP, and to ClickHouse in process with "
        "`fsync_after_insert` and `fsync_part_directory`. The bare write appends the same bytes to a file."
    )
    gain = median(theirs) / median(ours)
    claim = f"The median one-row durable append is at least {SINGLE_GAIN}x faster than ClickHouse's"
    return markdown, Target(claim, f"{gain:.2f}x", gain >= SINGLE_GAIN)


def _bare_writes(path: Path, bodies: Sequence[bytes]) -> list[float]:
    with path.open("ab", buffering=0) as file:

        def write(body: bytes) -> None:
            file.write(body)
            os.fdatasync(file)

        return [timed(write, body) for body in bodies]


def _sustained(setup: Setup, directory: Path, reviews: Path) -> tuple[str, Target, float]:
    """Times ingest at full speed. Returns the Markdown, the target, and Eddyline's rows per second with NDJSON."""
    progress("Timing sustained ingest")
    parts = list(batches(reviews, ROWS_PER_APPEND))
    rows, lines = sum(part.num_rows for part in parts), ndjson_bodies(parts)
    ours = _into_eddyline(setup, directory / "ndjson", NDJSON, lines, rows)
    arrow = _into_eddyline(setup, directory / "arrow", ARROW, [arrow_body(part) for part in parts], rows)
    theirs = _into_clickhouse(directory / "clickhouse", lines, rows)

    header = ["Sustained ingest", "Rows/s", "Against ClickHouse", "Rows/s until acknowledged", "Backlog at the end"]
    cells = (
        [
            name,
            f"{each.rate:,.0f}",
            f"{each.rate / theirs.rate:.2f}x",
            f"{rows / each.acknowledged_seconds:,.0f}",
            each.backlog,
        ]
        for name, each in (("Eddyline, NDJSON", ours), ("Eddyline, Arrow", arrow), ("ClickHouse, NDJSON", theirs))
    )
    markdown = (
        f"{table(header, cells, '--:')}\n\n"
        f"{rows:,} reviews in prepared appends of {ROWS_PER_APPEND:,} rows, from {WRITERS} writers on each side. "
        f"Eddyline's clock runs until at most one fragment, {BACKLOG_BYTES // MIB} MiB decoded, awaits conversion. "
        "ClickHouse's stops at the last acknowledgement. Neither waits for merges."
    )
    gain = ours.rate / theirs.rate
    claim = f"Sustained NDJSON ingest, with conversion keeping up, is at least {SUSTAINED_GAIN}x ClickHouse's"
    return markdown, Target(claim, f"{gain:.2f}x", gain >= SUSTAINED_GAIN), ours.rate


def _into_eddyline(setup: Setup, directory: Path, content_type: str, bodies: Sequence[bytes], rows: int) -> Sustained:
    requests = [append("reviews", content_type, body) for body in bodies]
    with (
        Node(setup.binary, directory) as node,
        connections(node.url, WRITERS) as writers,
        closing(eddyline.Client(node.url)) as client,
    ):
        api = Api(node.url)
        api.put_table("reviews", tables.REVIEWS_SPEC)
        start = time.perf_counter()
        write_all(writers, requests)
        acknowledged = time.perf_counter()
        most_rows = BACKLOG_BYTES * rows / api.metric("eddyline_appended_bytes_total")

        def log_rows() -> int:
            return int(measure(client, "SELECT log_rows FROM system.tables").rows[0][0])

        wait_until(lambda: log_rows() <= most_rows, "conversion to catch up", eddyline.TIMEOUT_SECONDS)
        converted = time.perf_counter()
        backlog = f"{log_rows():,} unconverted rows"
        check_rows("Eddyline's table", api.count("reviews"), rows)
    return Sustained(rows, acknowledged - start, converted - start, backlog)


def _into_clickhouse(directory: Path, bodies: Sequence[bytes], rows: int) -> Sustained:
    statements = [insert(body) for body in bodies]
    with durable_reviews(directory, WRITERS) as clickhouse:
        start = time.perf_counter()
        write_all(clickhouse.writers, statements)
        seconds = time.perf_counter() - start
        backlog = f"{clickhouse.parts():,} parts"
        check_rows("ClickHouse's table", clickhouse.rows(), rows)
    return Sustained(rows, seconds, seconds, backlog)

"""Times writes to an embedded node: single rows, full-speed ingest, and ingest while queries run.

The first two are compared with ClickHouse, which has fsync on.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from bench import scratch, streaming, sustained, tables
from bench.appends import NDJSON, append, batches, connections, ndjson_bodies, timed, write_all
from bench.clickhouse_inserts import durable_table, insert
from bench.measured import check_rows, milliseconds, percentile
from bench.report import progress, table
from bench.section import Section, Setup, Target
from bench.sustained import ROWS_PER_APPEND, WRITERS, Finish
from bench.tables import Table
from harness.client import Client as Api
from harness.node import Node

SINGLE_APPENDS = 500
WARM_UP_APPENDS = 10
SINGLE_GAIN = 5

# The share of `reviews` to ingest. It is large enough that merges begin, and that `BACKLOG_BYTES` is small beside it.
SHARE_OF_REVIEWS = 0.3
SUSTAINED_GAIN = 2


def run(setup: Setup) -> Section:
    reviews = tables.table(setup.shrunk(SHARE_OF_REVIEWS), "reviews")
    with scratch.directory(setup, "ingest") as directory:
        single, single_target = _single_rows(setup, directory / "single", reviews)
        full_speed, full_speed_target, rate = sustained.compare(
            setup, directory / "sustained", reviews, Finish.KEEPING_UP, SUSTAINED_GAIN
        )
        live, live_target = streaming.top_n(setup, directory / "streaming", rate / 2, WRITERS, ROWS_PER_APPEND)
    return Section("Ingest", f"{single}\n\n{full_speed}\n\n{live}", [single_target, full_speed_target, live_target])


def _single_rows(setup: Setup, directory: Path, reviews: Table) -> tuple[str, Target]:
    progress("Timing one-row appends")
    bodies = ndjson_bodies(list(batches(reviews.files[0], 1, WARM_UP_APPENDS + setup.scaled(SINGLE_APPENDS, least=20))))
    # One after another: ClickHouse's merges would otherwise compete with the others for the disk.
    with Node(setup.binary, directory / "eddyline") as node, connections(node.url, 1) as writers:
        api = Api(node.url)
        api.put_table("reviews", tables.REVIEWS_SPEC)
        ours = write_all(writers, [append("reviews", NDJSON, body) for body in bodies])[WARM_UP_APPENDS:]
        check_rows("Eddyline's table", api.count("reviews"), len(bodies))
    bare = _bare_writes(directory / "bare", bodies)[WARM_UP_APPENDS:]
    with durable_table(directory / "clickhouse", reviews, 1) as clickhouse:
        theirs = write_all(clickhouse.writers, [insert("reviews", body) for body in bodies])[WARM_UP_APPENDS:]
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

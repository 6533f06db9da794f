"""Times a top-100 query while rows stream into the table, and compares that with the idle table."""

import math
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow.parquet as pq

from bench import scratch, tables
from bench.answers import BenchmarkError
from bench.appends import NDJSON, append, batches, connections, ndjson_bodies, write_all
from bench.eddyline import TIMEOUT_SECONDS, Client
from bench.measured import Measured, check_rows, check_top_reviews, measure, milliseconds, percentile, top_reviews
from bench.report import progress, table
from bench.section import Setup, Target
from harness.client import Client as Api
from harness.node import Node
from harness.waiting import wait_until

SHARE_OF_REVIEWS = 0.2
LIMIT = 100
IDLE_SECONDS = 3
# Rows stream in for this long, which lets several fragments fill, close and be converted.
STREAMING_SECONDS = 15
LEAST_SECONDS = 1
# Queries start this far apart.
# Back to back, they would take a core from the writers, and the fast runs would outnumber the slow ones.
QUERY_INTERVAL_SECONDS = 0.05
MAX_SLOWDOWN = 3
# The writers must reach this share of the requested rate, or the table was not under the stated load.
LEAST_SHARE_OF_RATE = 0.9


def top_n(setup: Setup, directory: Path, rate: float, writers: int, rows_per_append: int) -> tuple[str, Target]:
    """Times the query on the idle table, and then while `rate` rows per second are appended."""
    progress(f"Timing the top {LIMIT} while {rate:,.0f} rows/s stream in")
    source = tables.table(setup.shrunk(SHARE_OF_REVIEWS), "reviews")
    scratch.prepare(setup.binary, directory, [source])
    reviews, rows = source.files[0], source.rows
    appends = math.ceil(rate * setup.scaled(STREAMING_SECONDS, LEAST_SECONDS) / rows_per_append)
    with (
        # The writers run in another process, so that they never hold the GIL of the process that times the queries.
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        Node(setup.binary, directory) as node,
        closing(Client(node.url)) as client,
    ):
        api = Api(node.url)
        measure(client, top_reviews(LIMIT))
        idle_until = time.monotonic() + setup.scaled(IDLE_SECONDS, LEAST_SECONDS)
        idle = _query_until(client, lambda: time.monotonic() > idle_until)
        check_top_reviews(client, idle, LIMIT)

        writing = pool.submit(_write, node.url, reviews, rate, writers, rows_per_append, appends)
        wait_until(lambda: writing.done() or api.metric("eddyline_appended_rows_total"), "rows", TIMEOUT_SECONDS)
        busy = _query_until(client, writing.done)
        sent, achieved = writing.result()
        check_rows("reviews", api.count("reviews"), rows + sent)
        _check_keys(reviews, sent, [idle[-1], *busy, measure(client, top_reviews(LIMIT))])

    times = {"At rest": [run.seconds for run in idle], f"Taking {achieved:,.0f} rows/s": [run.seconds for run in busy]}
    cells = (
        [name, str(len(seconds)), milliseconds(median(seconds)), milliseconds(percentile(seconds, 95))]
        for name, seconds in times.items()
    )
    markdown = (
        f"`{top_reviews(LIMIT)}`\n\n{table(['The table', 'Runs', 'Median', 'p95'], cells, '--:')}\n\n"
        f"It starts with {rows:,} rows. Another process appends {sent:,} with later dates as NDJSON, paced at "
        f"{rate:,.0f} rows/s. A query starts every {QUERY_INTERVAL_SECONDS * 1_000:g} ms, or when the last has ended."
    )
    idle_seconds, busy_seconds = map(median, times.values())
    slowdown = busy_seconds / idle_seconds
    return markdown, Target(
        f"While rows stream in at half the top rate, the top {LIMIT} takes at most {MAX_SLOWDOWN}x its idle time",
        f"{slowdown:.2f}x, at {achieved / rate:.0%} of that rate",
        slowdown <= MAX_SLOWDOWN and achieved >= LEAST_SHARE_OF_RATE * rate,
    )


def _write(url: str, reviews: Path, rate: float, writers: int, rows_each: int, appends: int) -> tuple[int, float]:
    """Appends the file's first rows at `rate`. Returns the number of rows sent, and the rows per second achieved."""
    parts = list(batches(reviews, rows_each, appends, later=True))
    requests = [append("reviews", NDJSON, body) for body in ndjson_bodies(parts)]
    rows = sum(part.num_rows for part in parts)
    with connections(url, writers) as senders:
        start = time.perf_counter()
        write_all(senders, requests, interval=rows_each / rate)
        return rows, min(rate, rows / (time.perf_counter() - start))


def _query_until(client: Client, is_over: Callable[[], bool]) -> list[Measured]:
    """Runs the query at intervals, at least once, until `is_over` returns true."""
    runs, deadline = [], time.monotonic() + TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        runs.append(measure(client, top_reviews(LIMIT)))
        time.sleep(max(0, QUERY_INTERVAL_SECONDS - runs[-1].seconds))
        if is_over():
            return runs
    raise BenchmarkError(f"the writers have not finished in {TIMEOUT_SECONDS} s")


def _check_keys(reviews: Path, sent: int, runs: list[Measured]) -> None:
    """Checks the sort keys of successive runs.

    Rows are only added, so the votes at each rank must never fall from one run to the next.
    The last run must reflect every row that was sent.
    """
    keys = [[row[0] for row in run.rows] for run in runs]
    for earlier, later in pairwise(keys):
        if len(later) < len(earlier) or any(new < old for old, new in zip(earlier, later, strict=False)):
            raise BenchmarkError(f"the top {LIMIT} lost a row while others streamed in")
    votes = pq.read_table(reviews, columns=["helpful_votes"]).column(0).to_numpy()
    if keys[-1] != np.sort(np.concatenate([votes, votes[:sent]]))[::-1][:LIMIT].tolist():
        raise BenchmarkError(f"the top {LIMIT} is wrong after the last append")

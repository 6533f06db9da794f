"""Runs queries and records their time and `stats`, and formats those figures for the report."""

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from bench.answers import BenchmarkError, Row, disagreement
from bench.eddyline import Client
from bench.report import MIB

SELECT_REVIEWS = "SELECT helpful_votes, product_title, review_headline, review_body"


@dataclass(frozen=True)
class Measured:
    rows: list[Row]
    # The time until the whole result has arrived as JSON bytes.
    seconds: float
    bytes_read: int
    store_requests: int
    peak_memory_bytes: int


def measure(client: Client, sql: str, settings: Mapping[str, bool] | None = None) -> Measured:
    body = json.dumps({"sql": sql, "settings": settings or {}}).encode()
    start = time.perf_counter()
    raw_reply = client.request("POST", "/v1/query", body)
    seconds = time.perf_counter() - start
    reply = json.loads(raw_reply)
    rows = [tuple(row[column["name"]] for column in reply["columns"]) for row in reply["rows"]]
    stats = reply["stats"]
    return Measured(rows, seconds, stats["bytesRead"], stats["storeRequests"], stats["peakMemoryBytes"])


def summary(runs: Sequence[Measured]) -> Measured:
    """Combines the runs into one, with the median time and the maximum of every other figure."""
    return Measured(
        runs[0].rows,
        median(run.seconds for run in runs),
        max(run.bytes_read for run in runs),
        max(run.store_requests for run in runs),
        max(run.peak_memory_bytes for run in runs),
    )


def top_reviews(limit: int, where: str = "true", table: str = "reviews") -> str:
    condition = "" if where == "true" else f" WHERE {where}"
    return f"{SELECT_REVIEWS} FROM {table}{condition} ORDER BY helpful_votes DESC LIMIT {limit}"


def check_top_reviews(client: Client, runs: Sequence[Measured], limit: int, where: str = "true") -> None:
    """Fails unless each run has a right answer to the query `top_reviews`. Tied rows may differ.

    The expected rows come from a query without a LIMIT, so that they do not depend on the Top-N code.
    """
    if not runs[0].rows:
        raise BenchmarkError(f"the top {limit} where {where} is empty")
    # If the answer has `limit` rows, fetch only rows with at least as many votes as its last row. A shorter answer
    # must hold every matching row, so fetch them all.
    cut = f" AND helpful_votes >= {runs[0].rows[-1][0]}" if len(runs[0].rows) == limit else ""
    candidates = measure(client, f"{SELECT_REVIEWS} FROM reviews WHERE {where}{cut}").rows
    expected = sorted(candidates, reverse=True)[:limit]
    for run in runs:
        if difference := disagreement(run.rows, expected, candidates):
            raise BenchmarkError(f"a top {limit} where {where} is wrong: {difference}")


def check_rows(what: str, found: int, expected: int) -> None:
    if found != expected:
        raise BenchmarkError(f"{what} has {found:,} rows instead of {expected:,}")


def percentile(values: Sequence[float], percent: int) -> float:
    """Returns the percentile by the nearest-rank method, so the result is always one of `values`."""
    return sorted(values)[-(-len(values) * percent // 100) - 1]


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1_000:,.2f} ms"


def mebibytes(size: float) -> str:
    return f"{size / MIB:,.2f} MiB"

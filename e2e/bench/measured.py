"""Queries with all their `stats`, and how the figures are spelled."""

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
    # Until the whole result is in hand as JSON bytes.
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
    """The median time, and the most that any run needed of the rest."""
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
    """Fails unless each run answers `top_reviews`, up to ties. The reference has no LIMIT, so it is no Top-N search."""
    if not runs[0].rows:
        raise BenchmarkError(f"the top {limit} where {where} is empty")
    # A short answer is right only if no more rows match at all.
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
    """By nearest rank, so it is one of the values."""
    return sorted(values)[-(-len(values) * percent // 100) - 1]


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1_000:,.2f} ms"


def mebibytes(size: float) -> str:
    return f"{size / MIB:,.2f} MiB"

"""The synthetic `logs` table: a week of service logs, in the order of time but for a few seconds."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bench.reviews import ROWS_PER_GROUP, SEED

START = datetime(2026, 3, 1, tzinfo=UTC)
DAYS = 7
END = START + timedelta(days=DAYS)
JITTER_SECONDS = 3

SERVICES = [f"service-{number:02}" for number in range(40)]
HOSTS = [f"pod-{hashlib.sha256(b'%d' % number).hexdigest()[:4]}-{number}" for number in range(800)]
REGIONS = ["eu-north", "us-south", "ca-east", "ap-east", "af-south"]
USERS = 1_000_000
ERROR_STATUSES = {500: 1, 502: 1, 503: 1}
OTHER_STATUSES = {200: 80, 201: 10, 304: 7, 404: 3}
MEAN_LINES_PER_TRACE = 4
# The lines of one trace lie within this many rows, among those of others.
TRACE_SPREAD = 40

COLUMN_TYPES = {
    "ts": "timestamp",
    "service": "string",
    "host": "string",
    "level": "string",
    "status": "int32",
    "duration_ms": "float64",
    "bytes": "int64",
    "user_id": "int64",
    "trace_id": "string",
    "message": "string",
    "attributes": "json",
}


@dataclass(frozen=True)
class Event:
    percent: float
    level: str
    # The first blank takes an id, and the second a small number.
    message: str


EVENTS = [
    Event(30, "info", "GET /shop/v1/articles/{} answered by a mirror in {} ms"),
    Event(25, "debug", "no cached copy of the profile:{} found; asking the database, try number {}"),
    Event(20, "info", "PUT /shop/v1/baskets/{}/lines stored, new amount={}"),
    Event(10, "info", "account {} passed the second factor on handset {}"),
    Event(8, "info", "queued notice parcel.shipped sequence={} shard={} for the courier"),
    Event(4, "warn", "report on the view shipments, run {} needed {} ms and sorted its rows on the disk"),
    Event(2, "error", "call to the tax gateway, ticket {} ended: connection reset by remote after {} ms"),
    Event(
        1, "error", "uncaught failure in task {}\n  at depot.Parcel.weigh(Parcel.kt:41)\n  at depot.Belt.go(Belt.kt:{})"
    ),
    Event(0.001, "error", "stock update {} given up: deadlock against {}"),
]


def row_groups(rows: int) -> Iterator[pa.Table]:
    random = np.random.default_rng(SEED)
    for first in range(0, rows, ROWS_PER_GROUP):
        yield _row_group(random, np.arange(first, min(first + ROWS_PER_GROUP, rows), dtype=np.int64), rows)


def trace_near(row: int) -> str:
    """The id of a trace around this row. About one id in fifty has no lines."""
    return _trace_id((row + TRACE_SPREAD) // MEAN_LINES_PER_TRACE)


def _row_group(random: np.random.Generator, positions: np.typing.NDArray[np.int64], table_rows: int) -> pa.Table:
    rows = len(positions)

    def skewed(bound: int) -> np.typing.NDArray[np.int64]:
        """Squaring makes the first values the most common."""
        return (bound * np.square(random.random(rows))).astype(np.int64)

    def weighted(weights: Mapping[int, float]) -> np.typing.NDArray[np.int32]:
        shares = np.array(list(weights.values())) / sum(weights.values())
        return random.choice(np.array(list(weights), np.int32), rows, p=shares)

    def digits(bound: int) -> pa.Array:
        return pc.cast(random.integers(bound, size=rows), pa.string())

    events = weighted({number: event.percent for number, event in enumerate(EVENTS)})
    levels = pc.take([event.level for event in EVENTS], events)
    is_error = pc.equal(levels, "error")
    seconds_per_row = ((END - START).total_seconds() - JITTER_SECONDS) / table_rows
    seconds = START.timestamp() + positions * seconds_per_row + random.uniform(0, JITTER_SECONDS, rows)
    attributes = _filled(
        ['{"region":"{}","release":"3.{}","peer":{"address":"10.{}.{}.1","attempts":{}}}'],
        np.zeros(rows, np.int32),
        [pc.take(REGIONS, skewed(len(REGIONS))), digits(12), digits(256), digits(256), digits(3)],
    )
    return pa.table(
        {
            "ts": pa.array((seconds * 10**6).astype(np.int64), pa.timestamp("us", "UTC")),
            "service": pc.take(SERVICES, skewed(len(SERVICES))),
            "host": pc.take(HOSTS, skewed(len(HOSTS))),
            "level": levels,
            "status": pc.if_else(is_error, weighted(ERROR_STATUSES), weighted(OTHER_STATUSES)),
            "duration_ms": random.lognormal(3, 1.2, rows).round(2),
            "bytes": random.lognormal(7, 1.5, rows).astype(np.int64),
            "user_id": skewed(USERS),
            "trace_id": _trace_ids((positions + random.integers(TRACE_SPREAD, size=rows)) // MEAN_LINES_PER_TRACE),
            "message": _filled([event.message for event in EVENTS], events, [digits(10**7), digits(500)]),
            "attributes": attributes.cast(pa.json_()),
        }
    )


def _filled(forms: Sequence[str], choices: np.typing.NDArray[np.int32], blanks: Sequence[pa.Array]) -> pa.Array:
    """For each row, the form that it chose, with each `{}` replaced by its value from the next of `blanks`."""
    first, *later = (pc.take(list(texts), choices) for texts in zip(*(form.split("{}") for form in forms), strict=True))
    rest = (piece for pair in zip(blanks, later, strict=True) for piece in pair)
    return pc.binary_join_element_wise(first, *rest, "")


def _trace_ids(numbers: np.typing.NDArray[np.int64]) -> pa.Array:
    distinct, positions = np.unique(numbers, return_inverse=True)
    return pc.take([_trace_id(number) for number in distinct.tolist()], positions)


def _trace_id(number: int) -> str:
    return hashlib.blake2s(b"%d" % number, digest_size=16).hexdigest()

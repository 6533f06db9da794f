"""The synthetic `hits` table: a web analytics log of 105 columns, most of them narrow and skewed towards zero."""

from collections.abc import Iterator
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa

from bench.reviews import ROWS_PER_GROUP, SEED, Prose

COUNTERS = 5_000
FIRST_SECOND = int(datetime(2013, 7, 1, tzinfo=UTC).timestamp())
# Event times span about a month. They are in random order, so the earliest rows lie anywhere in the table.
SECONDS = 2_600_000
NUMBER_COLUMNS = 76
# The number columns take turns at having 1 to this many digits.
MOST_DIGITS = 7
TEXT_COLUMNS = 26
# The first text columns are like URLs, and the others hold one of a few labels.
PATH_COLUMNS = 4
LABELS = 400

COLUMN_TYPES = {
    "watch_id": "int64",
    "counter_id": "int32",
    "event_time": "timestamp",
    **{f"n{number}": "int32" for number in range(NUMBER_COLUMNS)},
    **{f"s{number}": "string" for number in range(TEXT_COLUMNS)},
}


def row_groups(rows: int) -> Iterator[pa.Table]:
    random = np.random.default_rng(SEED)
    prose = Prose(random)
    for first_id in range(0, rows, ROWS_PER_GROUP):
        yield _row_group(random, prose, np.arange(first_id, min(first_id + ROWS_PER_GROUP, rows), dtype=np.int64))


def _row_group(random: np.random.Generator, prose: Prose, ids: np.typing.NDArray[np.int64]) -> pa.Table:
    def skewed(bound: int, power: int) -> np.typing.NDArray[np.int32]:
        return (bound * np.power(random.random(len(ids)), power)).astype(np.int32)

    seconds = pa.array(random.integers(FIRST_SECOND, FIRST_SECOND + SECONDS, len(ids)), pa.timestamp("s", "UTC"))
    arrays = [
        ids,
        skewed(COUNTERS, power=3),
        seconds.cast(pa.timestamp("us", "UTC")),
        *(skewed(10 * 10 ** (number % MOST_DIGITS), power=4) for number in range(NUMBER_COLUMNS)),
        *(prose.column(len(ids), mean_words=10, separator="/") for _ in range(PATH_COLUMNS)),
        *(prose.words(skewed(LABELS, power=6)) for _ in range(PATH_COLUMNS, TEXT_COLUMNS)),
    ]
    return pa.table(arrays, names=list(COLUMN_TYPES))

"""What a timed query returns, and when two Top-N answers agree."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

# Values in the order of the SELECT list, which starts with the sort key.
Row = tuple[Any, ...]


class BenchmarkError(Exception):
    """The benchmark has failed in a way that makes its figures not worth reporting."""


@dataclass(frozen=True)
class Answer:
    rows: list[Row]
    # The time until the whole result has arrived as JSON bytes. It excludes parsing, which would measure Python.
    seconds: float
    # The stored bytes that the query read. Only Eddyline reports this.
    bytes_read: int = 0


def disagreement(rows: list[Row], expected: list[Row], candidates: list[Row]) -> str | None:
    """Describes how the Top-N answer `rows` differs from `expected`, or returns `None` if they agree.

    Rows that tie on the sort key may come in any order, and any of them may be the ones that fit in the LIMIT.
    `candidates` holds every row of the table whose key sorts no later than the last key of `expected`.
    """
    if len(rows) != len(expected):
        return f"{len(rows)} rows instead of {len(expected)}"
    for position, (row, expected_row) in enumerate(zip(rows, expected, strict=True)):
        if row[0] != expected_row[0]:
            return f"row {position} has the key {row[0]!r} instead of {expected_row[0]!r}"
    if surplus := Counter(rows) - Counter(candidates):
        return f"{surplus.total()} of the rows are repeated or not in the table, such as {next(iter(surplus))!r:.200}"
    return None

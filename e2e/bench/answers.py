"""What a timed query returns, and when two Top-N answers agree."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

# Values in the order of the SELECT list, which starts with the sort key.
Row = tuple[Any, ...]


class BenchmarkError(Exception):
    """The run gives no figures worth reporting."""


@dataclass(frozen=True)
class Answer:
    rows: list[Row]
    # Until the whole result is in hand as JSON bytes. Parsing them would time Python.
    seconds: float
    # Only Eddyline counts stored bytes.
    bytes_read: int = 0


def disagreement(rows: list[Row], expected: list[Row], candidates: list[Row]) -> str | None:
    """How `rows` differs from `expected`, other than in the order of ties and the choice among them.

    `candidates` is every row of the table whose key is as good as the last expected one.
    """
    if len(rows) != len(expected):
        return f"{len(rows)} rows instead of {len(expected)}"
    for position, (row, expected_row) in enumerate(zip(rows, expected, strict=True)):
        if row[0] != expected_row[0]:
            return f"row {position} has the key {row[0]!r} instead of {expected_row[0]!r}"
    if surplus := Counter(rows) - Counter(candidates):
        return f"{surplus.total()} of the rows are repeated or not in the table, such as {next(iter(surplus))!r:.200}"
    return None

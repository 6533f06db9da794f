"""Running a query on both systems, and saying how the answers differ."""

import math
from collections import Counter
from datetime import datetime
from decimal import Decimal
from typing import Any

import duckdb

from agreement.shapes import Query
from harness.client import ApiError, Client

Row = tuple[Any, ...]


def disagreement(api: Client, reference: duckdb.DuckDBPyConnection, query: Query) -> str | None:
    expected = [tuple(map(_as_in_json, row)) for row in reference.execute(query.reference_sql or query.sql).fetchall()]
    try:
        found = api.query(query.sql)
    except ApiError as error:
        return str(error)
    missing, surplus = Counter(expected) - Counter(found), Counter(found) - Counter(expected)
    if missing or surplus:
        return f"of {len(expected)} rows, missing: {_sample(missing)}; surplus: {_sample(surplus)}"
    for position, (row, expected_row) in enumerate(zip(found, expected, strict=True)):
        if row[: query.ordered_columns] != expected_row[: query.ordered_columns]:
            return f"row {position} is {row} instead of {expected_row}"
    return None


def _as_in_json(value: Any) -> Any:
    if isinstance(value, datetime):
        return f"{value.isoformat()}Z"
    if isinstance(value, Decimal):
        return str(value)
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value


def _sample(rows: Counter[Row]) -> str:
    return f"{rows.total()}, such as {next(iter(rows))}" if rows else "none"

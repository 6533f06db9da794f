"""The columns that all tables share, and random rows that are full of NULLs, NaNs and ties."""

import math
from datetime import datetime, timedelta
from decimal import Decimal
from random import Random
from typing import Any, NamedTuple

import pyarrow as pa

Row = dict[str, Any]


class Column(NamedTuple):
    name: str
    eddyline_type: str
    duckdb_type: str
    arrow_type: pa.DataType


COLUMNS = (
    # Unique within a table.
    Column("id", "int64", "BIGINT", pa.int64()),
    # Often the id of a row in another table.
    Column("link", "int64", "BIGINT", pa.int64()),
    Column("revision", "int64", "BIGINT", pa.int64()),
    Column("kind", "string", "VARCHAR", pa.string()),
    Column("grade", "int32", "INTEGER", pa.int32()),
    Column("score", "float64", "DOUBLE", pa.float64()),
    Column("price", "decimal(9,2)", "DECIMAL(9,2)", pa.decimal128(9, 2)),
    Column("seen", "timestamp", "TIMESTAMP", pa.timestamp("us")),
    Column("flag", "bool", "BOOLEAN", pa.bool_()),
    Column("tag", "string", "VARCHAR", pa.string()),
    Column("title", "string", "VARCHAR", pa.string()),
    Column("body", "string", "VARCHAR", pa.string()),
    Column("note", "string", "VARCHAR", pa.string()),
)
# This column is added to each table after the table already has rows.
ADDED = Column("added", "int64", "BIGINT", pa.int64())
WIDE = ("title", "body", "note")

IDS = 6_000
KINDS = ("", "Zebra", "apple", "apple pie", "fig", "kiwi", "plum", "éclair")
GRADES = range(-3, 9)
ADDED_VALUES = range(20)
ODD_SCORES = (None, None, math.nan, math.nan, math.inf, -math.inf)
# The share of scores that are NULL, NaN or infinite. It is low, so that even a small LIMIT reaches ordinary scores.
ODD_SCORE_SHARE = 0.01
FIRST_SEEN = datetime(2024, 2, 20)


def row(random: Random, row_id: int, revision: int) -> Row:
    def or_null(value: object, share: float = 0.08) -> object:
        return None if random.random() < share else value

    def text(longest: int) -> str:
        return random.randbytes(random.randint(0, longest // 2)).hex()

    return {
        "id": row_id,
        "link": or_null(random.randrange(IDS)),
        "revision": revision,
        "kind": or_null(random.choice(KINDS)),
        "grade": or_null(random.choice(GRADES)),
        "score": random.choice(ODD_SCORES) if random.random() < ODD_SCORE_SHARE else score(random),
        "price": or_null(price(random)),
        "seen": or_null(seen(random), 0.01),
        "flag": or_null(random.random() < 0.3),
        "tag": or_null(tag(random)),
        "title": text(40),
        "body": or_null(text(200)),
        "note": or_null(text(80), 0.3),
        "added": or_null(random.choice(ADDED_VALUES)),
    }


def score(random: Random) -> float:
    """Returns a score that a float holds exactly. It is never -0.0, which Eddyline and DuckDB sort differently."""
    return random.randint(-400, 400) / 4


def price(random: Random) -> Decimal:
    return Decimal(random.randint(-500, 2_000)).scaleb(-2)


def seen(random: Random) -> datetime:
    return FIRST_SEEN + timedelta(minutes=10 * random.randrange(2_000))


def tag(random: Random) -> str:
    return f"tag-{random.randrange(1_500)}"

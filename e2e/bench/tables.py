"""The tables that every engine gets: their specs and their generated files."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from bench import hits, logs, reviews
from bench.report import progress
from bench.section import Setup

REVIEW_ROWS = 10_000_000
HIT_ROWS = 3_000_000
LOG_ROWS = 10_000_000
LATEST_REVIEW_ROWS = 2_000_000
UPSERTED_SHARE = 0.1


def _spec(column_types: Mapping[str, str], **keys: list[str]) -> dict[str, Any]:
    return {"columns": [{"name": name, "type": kind, "nullable": False} for name, kind in column_types.items()], **keys}


REVIEWS_SPEC = _spec(reviews.COLUMN_TYPES, clusterBy=["review_date", "product_category"])
SPECS = {
    "reviews": REVIEWS_SPEC,
    "hits": _spec(hits.COLUMN_TYPES, clusterBy=["counter_id"]),
    "latest_reviews": _spec(reviews.COLUMN_TYPES, primaryKey=["review_id"]),
    "products": _spec(reviews.PRODUCT_COLUMN_TYPES, clusterBy=["product_id"]),
    "logs": _spec(logs.COLUMN_TYPES, clusterBy=["ts"]),
}


def named(sql: str) -> str:
    """Replaces each `{name}` by the plain name of the table."""
    return re.sub(r"\{(\w+)\}", r"\1", sql)


@dataclass(frozen=True)
class Table:
    name: str
    spec: Mapping[str, Any]
    # The source files, in loading order.
    # With a primary key, later files hold only new versions of the first file's rows.
    files: list[Path]

    @property
    def primary_key(self) -> list[str]:
        return list(self.spec.get("primaryKey", []))

    @property
    def sort_key(self) -> list[str]:
        return list(self.spec.get("clusterBy", self.primary_key))

    @property
    def rows(self) -> int:
        return int(pq.read_metadata(self.files[0]).num_rows)


def reviews_file(setup: Setup) -> Path:
    rows = setup.scaled(REVIEW_ROWS)
    return _generated(setup, f"reviews-{rows}", lambda: reviews.row_groups(rows))


def table(setup: Setup, name: str) -> Table:
    """Generates its files if they are missing."""
    return Table(name, SPECS[name], _FILES[name](setup))


def upserted_reviews(setup: Setup, upserts: int) -> Table:
    """All of `reviews` with a primary key, and then new versions of so many random keys."""
    rows = setup.scaled(REVIEW_ROWS)
    versions = _generated(setup, f"{upserts}-upserts-of-{rows}", lambda: reviews.rewritten(upserts, rows))
    return Table("latest_reviews", SPECS["latest_reviews"], [reviews_file(setup), versions])


def kept_path(setup: Setup, name: str) -> Path:
    """Returns a path in the work folder that is specific to this scale and seed, for data that later runs reuse."""
    return setup.work_dir / f"{name}-scale-{setup.scale:g}-seed-{reviews.SEED}"


def _hits_file(setup: Setup) -> Path:
    rows = setup.scaled(HIT_ROWS)
    return _generated(setup, f"hits-{rows}", lambda: hits.row_groups(rows))


def _logs_file(setup: Setup) -> Path:
    rows = setup.scaled(LOG_ROWS)
    return _generated(setup, f"logs-{rows}", lambda: logs.row_groups(rows))


def _latest_reviews_files(setup: Setup) -> list[Path]:
    source, rows = reviews_file(setup), setup.scaled(LATEST_REVIEW_ROWS)
    first_versions = _generated(setup, f"latest-reviews-{rows}", lambda: _first_rows(source, rows))
    upserts = _generated(setup, f"upserts-{rows}", lambda: reviews.revoted(_first_rows(source, rows), UPSERTED_SHARE))
    return [first_versions, upserts]


_FILES: dict[str, Callable[[Setup], list[Path]]] = {
    "reviews": lambda setup: [reviews_file(setup)],
    "hits": lambda setup: [_hits_file(setup)],
    "latest_reviews": _latest_reviews_files,
    "products": lambda setup: [_generated(setup, "products", lambda: iter([reviews.products()]))],
    "logs": lambda setup: [_logs_file(setup)],
}


def _generated(setup: Setup, name: str, row_groups: Callable[[], Iterator[pa.Table]]) -> Path:
    """Returns the path of a Parquet file of `row_groups()`. It writes the file, unless an earlier call already has."""
    path = setup.work_dir / f"{name}-seed-{reviews.SEED}.parquet"
    if path.exists():
        return path
    progress(f"Generating {path}")
    setup.work_dir.mkdir(parents=True, exist_ok=True)
    groups = row_groups()
    first_group = next(groups)
    partial = path.with_suffix(".partial")
    with pq.ParquetWriter(partial, first_group.schema, compression="zstd") as writer:
        writer.write_table(first_group)
        for group in groups:
            writer.write_table(group)
    return partial.replace(path)


def _first_rows(path: Path, rows: int) -> Iterator[pa.Table]:
    with pq.ParquetFile(path) as file:
        for number in range(file.num_row_groups):
            group = file.read_row_group(number).slice(0, rows)
            yield group
            if (rows := rows - group.num_rows) == 0:
                return

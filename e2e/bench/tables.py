"""The tables that every engine gets: their generated files, their specs, and a node that has loaded them."""

import hashlib
import json
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from bench import eddyline, hits, machine, reviews
from bench.answers import BenchmarkError
from bench.eddyline import Load
from bench.report import progress
from bench.section import Setup
from harness.client import Client
from harness.node import Node
from harness.waiting import wait_until

REVIEW_ROWS = 10_000_000
HIT_ROWS = 3_000_000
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
}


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


def hits_file(setup: Setup) -> Path:
    rows = setup.scaled(HIT_ROWS)
    return _generated(setup, f"hits-{rows}", lambda: hits.row_groups(rows))


def all_tables(setup: Setup) -> dict[str, Table]:
    """Returns every table by name, after generating any source files that are missing."""
    source, rows = reviews_file(setup), setup.scaled(LATEST_REVIEW_ROWS)
    first_versions = _generated(setup, f"latest-reviews-{rows}", lambda: _first_rows(source, rows))
    upserts = _generated(setup, f"upserts-{rows}", lambda: reviews.revoted(_first_rows(source, rows), UPSERTED_SHARE))
    files = {
        "reviews": [source],
        "hits": [hits_file(setup)],
        "latest_reviews": [first_versions, upserts],
        "products": [_generated(setup, "products", lambda: iter([reviews.products()]))],
    }
    return {name: Table(name, spec, files[name]) for name, spec in SPECS.items()}


def kept_path(setup: Setup, name: str) -> Path:
    """Returns a path in the work folder that is specific to this scale and seed, for data that later runs reuse."""
    return setup.work_dir / f"{name}-scale-{setup.scale:g}-seed-{reviews.SEED}"


def loaded_node_dir(setup: Setup) -> Path:
    """Returns the directory of a stopped node with all tables loaded and optimized.

    Later runs reuse the directory, so callers must not change its tables.
    """
    directory = kept_path(setup, "node")
    if _figures_path(setup).exists():
        return directory
    discard_loaded_node(setup)
    tables = all_tables(setup)
    # The short grace lets the inputs of merges go now, and not during a timed query.
    with Node(setup.binary, directory, "--garbage-grace", "1s") as node:
        figures = {name: asdict(_load(setup, node, table)) for name, table in tables.items()}
        files = Client(node.url).count("system.files")
        wait_until(lambda: len(list(node.data_dir.rglob("*.parquet"))) == files, "merged files to go", timeout=600)
        node.terminate()
    (directory / "loaded-by").write_text(_binary_digest(setup))
    partial = directory / "loads.partial"
    partial.write_text(json.dumps(figures, indent=2))
    partial.replace(_figures_path(setup))
    return directory


def loads(setup: Setup) -> dict[str, Load]:
    """The figures of the run that loaded the node, by table."""
    loaded_node_dir(setup)
    return {name: Load(**figures) for name, figures in json.loads(_figures_path(setup).read_text()).items()}


def is_loaded_by_another_binary(setup: Setup) -> bool:
    path = kept_path(setup, "node") / "loaded-by"
    return not path.exists() or path.read_text() != _binary_digest(setup)


def _binary_digest(setup: Setup) -> str:
    with setup.binary.open("rb") as binary:
        return hashlib.file_digest(binary, "sha256").hexdigest()


def discard_loaded_node(setup: Setup) -> None:
    _figures_path(setup).unlink(missing_ok=True)
    if (directory := kept_path(setup, "node")).exists():
        shutil.rmtree(directory)


def _figures_path(setup: Setup) -> Path:
    """Returns the path of the load figures. That file is written last, so it also shows that loading finished."""
    return kept_path(setup, "node") / "loads.json"


def _load(setup: Setup, node: Node, table: Table) -> Load:
    progress(f"Loading {table.name} into Eddyline, which logs to {node.log_path}")
    api = Client(node.url, timeout=eddyline.TIMEOUT_SECONDS)
    api.put_table(table.name, table.spec)
    start = time.perf_counter()
    for file in table.files:
        eddyline.load(setup.binary, node, table.name, str(file))
    loaded = time.perf_counter()
    api.optimize(table.name)
    optimized = time.perf_counter()
    peak_bytes = machine.peak_resident_bytes(node.pid)
    if (rows := api.count(table.name)) != table.rows:
        raise BenchmarkError(f"Eddyline has {rows:,} rows in {table.name} instead of {table.rows:,}")
    return Load(loaded - start, optimized - loaded, peak_bytes, rows, api.status(table.name)["rosBytes"])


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

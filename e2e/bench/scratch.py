"""Directories and tables that last for one section."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pyarrow.parquet as pq

from bench import eddyline, tables
from bench.measured import check_rows
from bench.section import Setup
from harness.client import Client
from harness.node import Node
from harness.waiting import wait_until

# These flags make a node delete the inputs of merges at once, so that it does not happen during a timed request.
SHORT_GRACE = ("--garbage-grace", "1s")


@contextmanager
def directory(setup: Setup, name: str) -> Iterator[Path]:
    """An empty directory on the work dir's disk. After a failure it stays, with the logs, until the next run."""
    path = setup.work_dir / f"scratch-{name}"
    if path.exists():
        shutil.rmtree(path)
    path.mkdir(parents=True)
    yield path
    shutil.rmtree(path)


def fewer_reviews(setup: Setup, share: float) -> Path:
    """A file like `tables.reviews_file`, with this share of its size."""
    return tables.reviews_file(replace(setup, scale=setup.scale * share))


def load_reviews(setup: Setup, node: Node, file: Path) -> int:
    """Creates `reviews` from the file, and returns the number of rows once they are in merged files."""
    api = Client(node.url, timeout=eddyline.TIMEOUT_SECONDS)
    api.put_table("reviews", tables.REVIEWS_SPEC)
    eddyline.load(setup.binary, node, "reviews", str(file))
    api.optimize("reviews")
    rows = int(pq.read_metadata(file).num_rows)
    check_rows("reviews", api.count("reviews"), rows)
    return rows


def prepare_reviews(setup: Setup, node_dir: Path, file: Path) -> int:
    """Runs `load_reviews` on a new embedded node in `node_dir`, waits until its garbage is gone, and stops it."""
    with Node(setup.binary, node_dir, *SHORT_GRACE) as node:
        rows = load_reviews(setup, node, file)
        wait_for_collection(node)
        node.terminate()
    return rows


def wait_for_collection(node: Node) -> None:
    """Waits until the node has deleted its converted logs and replaced files.

    The node must be embedded and run with `SHORT_GRACE`, and all its rows must be in visible files.
    """
    files, store = Client(node.url).count("system.files"), node.data_dir / "store"

    def is_clean() -> bool:
        return len(list(store.glob("ros/*/*.parquet"))) == files and not any(store.glob("wos/*.log"))

    wait_until(is_clean, "replaced logs and files to go", timeout=600)

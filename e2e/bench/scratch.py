"""Directories that last for one section, and the loading of tables into a node."""

import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from bench import eddyline, machine
from bench.eddyline import Load
from bench.measured import check_rows
from bench.report import progress
from bench.section import Setup
from bench.tables import Table
from harness.client import Client
from harness.node import Node
from harness.waiting import wait_until

# These flags make a node delete the inputs of merges at once, so that it does not happen during a timed request.
SHORT_GRACE = ("--garbage-grace", "1s")
# A node in this role converts, settles and merges nothing.
NO_COMPACTION = ("--role", "stream-server")


@contextmanager
def directory(setup: Setup, name: str) -> Iterator[Path]:
    """An empty directory on the work dir's disk. After a failure it stays, with the logs, until the next run."""
    path = setup.work_dir / f"scratch-{name}"
    if path.exists():
        shutil.rmtree(path)
    path.mkdir(parents=True)
    yield path
    shutil.rmtree(path)


def load(binary: Path, node: Node, table: Table) -> Load:
    """Creates the table from its files, and returns once its rows are in merged files."""
    progress(f"Loading {table.name} into Eddyline, which logs to {node.log_path}")
    api = Client(node.url, timeout=eddyline.TIMEOUT_SECONDS)
    # An interrupted load may have left it.
    if table.name in api.column("SELECT name FROM system.tables"):
        api.drop_table(table.name)
    api.put_table(table.name, table.spec)
    start = time.perf_counter()
    for file in table.files:
        eddyline.load(binary, node, table.name, str(file))
    loaded = time.perf_counter()
    api.optimize(table.name)
    optimized = time.perf_counter()
    peak_bytes = machine.peak_resident_bytes(node.pid)
    check_rows(table.name, api.count(table.name), table.rows)
    return Load(loaded - start, optimized - loaded, peak_bytes, table.rows, api.status(table.name)["rosBytes"])


def prepare(binary: Path, node_dir: Path, tables: Iterable[Table]) -> dict[str, Load]:
    """Loads the tables into an embedded node that is stopped afterwards and has no garbage left."""
    with Node(binary, node_dir, *SHORT_GRACE) as node:
        loads = {table.name: load(binary, node, table) for table in tables}
        wait_for_collection(node)
        node.terminate()
    return loads


def wait_for_collection(node: Node) -> None:
    """Waits until the node has deleted its converted logs and replaced files.

    The node must be embedded and run with `SHORT_GRACE`, and all its rows must be in visible files.
    """
    files, store = Client(node.url).count("system.files"), node.data_dir / "store"

    def is_clean() -> bool:
        return len(list(store.glob("ros/*/*.parquet"))) == files and not any(store.glob("wos/*.log"))

    wait_until(is_clean, "replaced logs and files to go", timeout=600)

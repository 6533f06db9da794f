"""The dashboard on a table larger than the node's memory: on a distant bucket, against a local directory."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from bench import comparison, dashboard, duck, loaded, report, scratch, served, tables, timing
from bench.dialects import EDDYLINE
from bench.query import Draw
from bench.report import MB, MIB, milliseconds, progress
from bench.round_trips import LATENCY_SECONDS, Latency
from bench.section import Section, Setup, Target
from harness.client import Client as Api
from harness.minio import Bucket, Minio, aws_environment
from harness.node import Node
from harness.proxy import Proxy

MEMORY_MIB = 256
MOST_RATIO = 1.5
LATER_PASSES = 5


@dataclass(frozen=True)
class Run:
    """One query on both nodes."""

    bucket_seconds: float
    local_seconds: float
    requests: int

    @property
    def ratio(self) -> float:
        return self.bucket_seconds / self.local_seconds

    def cells(self) -> list[str]:
        return [milliseconds(self.bucket_seconds), milliseconds(self.local_seconds), f"{self.requests:,}"]


def run(setup: Setup) -> Section:
    queries, latency = setup.chosen(dashboard.QUERIES), Latency(LATENCY_SECONDS)
    statements = [query.sql(EDDYLINE, Draw(0, setup.scale)) for query in queries]
    memory = ("--memory", f"{MEMORY_MIB}Mi")
    with scratch.directory(setup, "bucket-dashboard") as directory, Minio() as minio, Proxy(minio, latency) as proxy:
        local_dir, bucket = directory / "local", minio.create_bucket()
        stored_bytes = _copy_logs(setup, local_dir)
        bucket_dir = _move_store(loaded.copy(local_dir, directory / "bucket"), bucket)
        nodes = {
            "bucket": Node(setup.binary, bucket_dir, *memory, "--store", bucket.url, env=aws_environment(proxy.url)),
            "local": Node(setup.binary, local_dir, *memory),
        }
        with served.all_serving(nodes) as engines, duck.on_files(tables.table(setup, "logs")) as duckdb:
            servers = {name: variants[served.HTTP] for name, variants in engines.items()}

            def run_once(sql: str) -> Run:
                latency.take()
                bucket_seconds, local_seconds = (timing.seconds_of(server, sql) for server in servers.values())
                return Run(bucket_seconds, local_seconds, len(latency.take()))

            first, *passes = ([run_once(sql) for sql in statements] for _ in range(1 + LATER_PASSES))
            later = [_typical(runs) for runs in zip(*passes, strict=True)]
            for query in queries:
                comparison.check(setup, query, servers, duckdb)

    header = ["Query", "First: bucket", "local", "requests", "Later: bucket", "local", "requests", "Against local"]
    rows = (
        [query.name, *cold.cells(), *warm.cells(), f"{warm.ratio:.2f}x"]
        for query, cold, warm in zip(queries, first, later, strict=True)
    )
    sizes = f"{stored_bytes / MB:,.0f} MB of files and {MEMORY_MIB} MiB of memory"
    note = (
        f"Two nodes have the same {sizes}. One reads MinIO through a proxy that adds {LATENCY_SECONDS * 1_000:g} ms to "
        "each request. Both run all the queries once, and then "
        f"{LATER_PASSES} times more, of which the median time and the most requests are shown. "
        "The answers agree with DuckDB's."
    )
    ratio = max(each.ratio for each in later)
    target = Target(
        f"On a bucket and a table larger than memory, each repeated query takes at most {MOST_RATIO} times its "
        "time on a local directory",
        f"{ratio:.2f}x, with {sizes}",
        ratio <= MOST_RATIO and stored_bytes > MEMORY_MIB * MIB,
    )
    targets = [target] if len(queries) == len(dashboard.QUERIES) else []
    return Section("The dashboard on a bucket", f"{report.table(header, rows, '--:')}\n\n{note}", targets)


def _typical(runs: Sequence[Run]) -> Run:
    bucket_seconds, local_seconds = (
        median(run.bucket_seconds for run in runs),
        median(run.local_seconds for run in runs),
    )
    return Run(bucket_seconds, local_seconds, max(run.requests for run in runs))


def _copy_logs(setup: Setup, directory: Path) -> int:
    """Makes a node with only the kept `logs`, and returns the table's stored bytes."""
    with Node(setup.binary, loaded.copy(loaded.node_dir(setup, ["logs"]), directory), *scratch.SHORT_GRACE) as node:
        api = Api(node.url)
        for name in api.column("SELECT name FROM system.tables WHERE name <> 'logs'"):
            api.drop_table(name)
        scratch.wait_for_collection(node)
        stored_bytes: int = api.status("logs")["rosBytes"]
        node.terminate()
    return stored_bytes


def _move_store(node_dir: Path, bucket: Bucket) -> Path:
    """Leaves the node its catalog."""
    progress("Copying logs to MinIO")
    store = node_dir / "data" / "store"
    for path in store.rglob("*"):
        if path.is_file():
            bucket.write(str(path.relative_to(store)), path.read_bytes())
    shutil.rmtree(store)
    return node_dir

"""Measures how well the compactor sorts rows that arrive in random key order, and what that work costs."""

import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bench import eddyline, machine
from bench.answers import BenchmarkError
from harness.client import Client, RetryingClient
from harness.cluster import Cluster
from harness.exchange import Request
from harness.minio import Minio

SEED = 1
KEYS = 10**12
# The widths of the queried key ranges, as shares of all keys. Each width is queried at `RANGES_PER_WIDTH` places.
RANGE_WIDTHS = (0.0001, 0.001, 0.01, 0.1)
RANGES_PER_WIDTH = 20

SMALL_ROW_BYTES = 200
SMALL_IDLE_SECONDS = 5
# Fragments close all the time, so that merging starts from hundreds of small files.
SMALL_FLAGS = {"--fragment-bytes": "256Ki", "--fragment-age": "1s", "--idle-after": f"{SMALL_IDLE_SECONDS}s"}

WIDE_ROW_BYTES = 1_000
WIDE_ROWS_PER_APPEND = 8_000
# The default of `--idle-after`. The large table also uses the default fragment size.
WIDE_IDLE_SECONDS = 30
# If the large table settles in several runs, this share of its rows is added. A worker merges an idle table into one
# run only when the smaller runs add up to a quarter of the largest.
TOP_UP_SHARE = 0.3
MAX_TOP_UPS = 3

# Extra time to wait after `--idle-after` has passed, because a worker takes a moment to look at the table again.
SETTLING_MARGIN_SECONDS = 5


@dataclass(frozen=True)
class Files:
    count: int
    runs: int
    rows: int
    stored_bytes: int
    # The most times that any row was written to a file. Conversion counts as the first write.
    most_writes: int


@dataclass(frozen=True)
class Work:
    """What the worker did, and the files that it left."""

    files: Files
    conversions: int
    merges: int
    mean_writes: float
    peak_resident_bytes: int


@dataclass(frozen=True)
class RangeReads:
    """What a query of a key range returned and read, averaged over the ranges of one width."""

    width: float
    rows: float
    appended_bytes: float
    loaded_bytes: float

    @property
    def ratio(self) -> float:
        return self.appended_bytes / self.loaded_bytes


@dataclass(frozen=True)
class SmallAppends:
    appends: int
    seconds: float
    work: Work
    loaded: Files
    reads: list[RangeReads]


class MinioOnDisk(Minio):
    """A MinIO that stores its objects on disk, because memory has no room for all the copies of a large table."""

    def __init__(self, parent: Path) -> None:
        super().__init__()
        self._directory.rmdir()
        self._directory = Path(tempfile.mkdtemp(prefix="minio-", dir=parent))


def small_appends(
    binary: Path, cluster: Cluster, work_dir: Path, appends: int, rows_per_append: int, appends_per_second: float
) -> SmallAppends:
    """Compares two tables that hold the same rows.

    `appended` gets many small appends and only background merges. `loaded` is loaded in one go and then optimized.
    """
    api = _start(cluster, SMALL_FLAGS)
    random = np.random.default_rng(SEED)
    rows = _rows(random, appends * rows_per_append, SMALL_ROW_BYTES)

    _create(api, "appended")
    start = time.monotonic()
    for number in range(appends):
        time.sleep(max(0.0, start + number / appends_per_second - time.monotonic()))
        offset = number * rows_per_append
        _append(api, "appended", rows.slice(offset, rows_per_append), offset)
    seconds = time.monotonic() - start
    work = _settled_work(cluster, api, "appended", rows.num_rows, SMALL_IDLE_SECONDS)

    _create(api, "loaded")
    # The load goes through a new server with default flags, so that it is not cut into small fragments.
    cluster.flags = {}
    loader = cluster.add_server()
    with tempfile.NamedTemporaryFile(suffix=".parquet", dir=work_dir) as file:
        pq.write_table(pa.Table.from_batches([rows]), file.name)
        eddyline.load(binary, loader, "loaded", file.name)
    Client(loader.url, timeout=eddyline.TIMEOUT_SECONDS).optimize("loaded")

    reads = [_range_reads(api, random, width) for width in RANGE_WIDTHS]
    return SmallAppends(appends, seconds, work, _files(api, "loaded"), reads)


def large_table(cluster: Cluster, stored_bytes: int) -> Work:
    """Appends at least `stored_bytes` to a table, and returns once the worker has merged the table into one run."""
    api = _start(cluster, {"--idle-after": f"{WIDE_IDLE_SECONDS}s"})
    random = np.random.default_rng(SEED)
    _create(api, "wide")
    sent, wanted = 0, -(-stored_bytes // WIDE_ROW_BYTES)
    for _ in range(1 + MAX_TOP_UPS):
        for offset in range(sent, wanted, WIDE_ROWS_PER_APPEND):
            _append(api, "wide", _rows(random, min(WIDE_ROWS_PER_APPEND, wanted - offset), WIDE_ROW_BYTES), offset)
        work = _settled_work(cluster, api, "wide", wanted, WIDE_IDLE_SECONDS)
        if work.files.runs == 1:
            return work
        # Add rows to make the worker merge again. `optimize` would merge on the stream server instead, but it is the
        # worker's memory that is measured.
        sent, wanted = wanted, wanted + int(wanted * TOP_UP_SHARE)
    raise BenchmarkError(f"the worker leaves the large table in {work.files.runs} runs")


def _start(cluster: Cluster, flags: dict[str, str]) -> RetryingClient:
    # The server timeout is long, because on a busy machine a late heartbeat would revoke a job. The job's rows would
    # then count as written twice.
    cluster.flags = {"--garbage-grace": "1s", "--server-timeout": "60s", **flags}
    cluster.start(servers=1, workers=1)
    url = cluster.servers[0].url
    return RetryingClient(lambda: [url], eddyline.TIMEOUT_SECONDS)


def _create(api: RetryingClient, table: str) -> None:
    columns = [{"name": "k", "type": "int64"}, {"name": "payload", "type": "bytes"}]
    api.put_table(table, {"columns": columns, "clusterBy": ["k"]})
    api.put_stream(table, "rows")


def _rows(random: np.random.Generator, count: int, payload_bytes: int) -> pa.RecordBatch:
    """Uniform keys, and payloads that do not compress."""
    offsets = pa.py_buffer(np.arange(count + 1, dtype=np.int64) * payload_bytes)
    noise = pa.py_buffer(random.bytes(count * payload_bytes))
    payloads = pa.Array.from_buffers(pa.large_binary(), count, [None, offsets, noise])
    return pa.record_batch({"k": random.integers(KEYS, size=count), "payload": payloads})


def _append(api: RetryingClient, table: str, rows: pa.RecordBatch, offset: int) -> None:
    body = pa.BufferOutputStream()
    with pa.ipc.new_stream(body, rows.schema) as writer:
        writer.write_batch(rows)
    headers = {"content-type": "application/vnd.apache.arrow.stream"}
    target = f"/v1/tables/{table}/streams/rows/rows?offset={offset}"
    api.send(Request("POST", target, headers, body.getvalue().to_pybytes()))


def _settled_work(cluster: Cluster, api: RetryingClient, table: str, rows: int, idle_seconds: int) -> Work:
    _wait_until_settled(cluster, idle_seconds)
    (worker,) = cluster.workers
    files, metric = _files(api, table), Client(worker.url).metric
    if files.rows != rows:
        raise BenchmarkError(f"the files of {table} have {files.rows:,} of its {rows:,} rows")
    return Work(
        files,
        conversions=int(metric("eddyline_compaction_jobs_total", kind="convert", outcome="published")),
        merges=int(metric("eddyline_compaction_jobs_total", kind="merge", outcome="published")),
        mean_writes=metric("eddyline_compaction_written_rows_total") / rows,
        peak_resident_bytes=machine.peak_resident_bytes(worker.pid),
    )


def _quiet_seconds(cluster: Cluster, idle_seconds: int) -> int:
    """Returns how long a table must be quiet before no further merge can be expected.

    A worker waits `idle_seconds` before it merges an idle table. That wait doubles when a row is written to a file for
    the third time, and again with each further write.
    """
    writes = cluster.catalog.number("SELECT coalesce(max(writes), 0) FROM files")
    return (idle_seconds << max(writes - 2, 0)) + SETTLING_MARGIN_SECONDS


def _wait_until_settled(cluster: Cluster, idle_seconds: int) -> None:
    """Returns once there has been no log, no job and no new file for longer than a worker waits to merge."""
    work = " + ".join(f"(SELECT count(*) FROM {rows})" for rows in ("streamlets", "fragments", "leases"))
    deadline = time.monotonic() + eddyline.TIMEOUT_SECONDS
    at_rest, since = "", time.monotonic()
    while time.monotonic() - since < _quiet_seconds(cluster, idle_seconds):
        for node in cluster.nodes:
            if not node.running:
                raise BenchmarkError(f"a node has ended; its log is {node.log_path}")
        if time.monotonic() > deadline:
            raise BenchmarkError(f"merging has not settled; the worker's log is {cluster.workers[0].log_path}")
        time.sleep(1)
        (state,) = cluster.catalog.sql(f"SELECT {work}, max(id) FROM files")
        if state != at_rest or not state.startswith("0|"):
            at_rest, since = state, time.monotonic()


def _files(api: RetryingClient, table: str) -> Files:
    figures = "count(*), count(DISTINCT run), sum(stored_rows), sum(stored_bytes), max(writes)"
    (row,) = api.query(f"SELECT {figures} FROM system.files WHERE table_name = '{table}'")
    return Files(*row)


def _range_reads(api: RetryingClient, random: np.random.Generator, width: float) -> RangeReads:
    keys = int(KEYS * width)
    figures = []
    for first in random.integers(KEYS - keys, size=RANGES_PER_WIDTH):
        # An aggregate that needs every payload, and keeps the reply small.
        select = "SELECT count(*) AS matches, max(md5(payload)) AS digest"
        where = f"k >= {first} AND k < {first + keys}"
        appended, loaded = (
            api.call("POST", "/v1/query", {"sql": f"{select} FROM {table} WHERE {where}"})
            for table in ("appended", "loaded")
        )
        if appended["rows"] != loaded["rows"]:
            raise BenchmarkError(f"the tables differ where {where}: {appended['rows']} and {loaded['rows']}")
        figures.append((loaded["rows"][0]["matches"], appended["stats"]["bytesRead"], loaded["stats"]["bytesRead"]))
    return RangeReads(width, *np.mean(figures, axis=0).tolist())

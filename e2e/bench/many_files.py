"""A table of many small files that stay unmerged, as when no worker has run for a while."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa

from bench import scratch
from bench.answers import BenchmarkError
from bench.appends import ARROW, arrow_body, connections
from bench.report import progress
from harness.client import Client
from harness.exchange import Request
from harness.node import Node
from harness.services import scratch_directory
from harness.waiting import wait_until

TABLE = "events"
SPEC = {
    "columns": [
        {"name": "id", "type": "int64"},
        {"name": "score", "type": "int64"},
        {"name": "note", "type": "string"},
    ],
    "clusterBy": ["id"],
}
ROWS_PER_FILE = 100
# The rows of pending streams count as a backlog, which would slow the appends down.
UNBOUNDED_BACKLOG = ("--max-backlog", "1024Gi")
# Each conversion looks at all the fragments that wait, so few may.
STREAMS_AHEAD = 20
STREAMS_PER_COMMIT = 500


def rows(file: int) -> pa.RecordBatch:
    """Returns the rows of file number `file`. Ids ascend from file to file, and scores are random."""
    ids = np.arange(file * ROWS_PER_FILE, (file + 1) * ROWS_PER_FILE)
    scores = np.random.default_rng(file).integers(2**40, size=ROWS_PER_FILE)
    return pa.record_batch({"id": ids, "score": scores, "note": [f"event {number}" for number in ids]})


def content(files: int) -> pa.Table:
    return pa.Table.from_batches(map(rows, range(files)))


def prepare(binary: Path, node_dir: Path, files: int) -> None:
    """Makes the directory of a stopped node. Start it only with `scratch.NO_COMPACTION`.

    Each file comes from its own pending stream. Such a stream is converted separately from the others, and merges
    ignore its file until the stream is committed.
    """
    progress(f"Making {files:,} files")
    # In memory if there is room, since each file costs about ten syncs.
    draft = scratch_directory()
    try:
        streams = [f"file-{number}" for number in range(files)]
        with Node(binary, draft, *scratch.SHORT_GRACE, *UNBOUNDED_BACKLOG) as node:
            _convert(Client(node.url), streams)
            node.terminate()
        with Node(binary, draft, *scratch.NO_COMPACTION, *scratch.SHORT_GRACE) as node:
            api = Client(node.url)
            for first in range(0, files, STREAMS_PER_COMMIT):
                api.commit(TABLE, streams[first : first + STREAMS_PER_COMMIT])
            if (found := api.status(TABLE)["rosFiles"]) != files:
                raise BenchmarkError(f"{files:,} pending streams became {found:,} files")
            scratch.wait_for_collection(node)
            node.terminate()
    finally:
        # The directory is moved into place even after a failure, so that the node's log can be read.
        shutil.move(draft, node_dir)


def _convert(api: Client, streams: list[str]) -> None:
    def wait_for_files(count: int) -> None:
        published = {"kind": "convert", "outcome": "published"}
        wait_until(lambda: api.metric("eddyline_compaction_jobs_total", **published) >= count, f"{count} files")

    api.put_table(TABLE, SPEC)
    with connections(api.url, 1) as (send,):
        for number, stream in enumerate(streams):
            if number % STREAMS_AHEAD == 0:
                wait_for_files(number - STREAMS_AHEAD)
            path = f"/v1/tables/{TABLE}/streams/{stream}"
            send(Request("PUT", path, {"content-type": "application/json"}, b'{"type": "pending"}'))
            send(Request("POST", f"{path}/rows", {"content-type": ARROW}, arrow_body(rows(number))))
            send(Request("POST", f"{path}/finalize"))
    wait_for_files(len(streams))

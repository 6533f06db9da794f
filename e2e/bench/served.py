"""A running node as an engine to time over HTTP."""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, fields
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path
from urllib.parse import urlsplit

import pyarrow as pa

from bench import tables
from bench.answers import BenchmarkError
from bench.eddyline import TIMEOUT_SECONDS
from bench.report import progress
from harness.client import Client
from harness.node import Node

JSON = "application/json"
ARROW = "application/vnd.apache.arrow.stream"
CHUNK_BYTES = 2**20
# The name of its only variant.
HTTP = "HTTP"


@dataclass(frozen=True)
class Usage:
    """The most that any run of a query read and allocated. The first run counts too, so caches cannot hide a cost."""

    bytes_read: int
    store_requests: int
    peak_memory_bytes: int


class Eddyline:
    """Runs queries on Eddyline over one kept-alive connection. It implements `timing.Variant`."""

    def __init__(self, node: Node, timed_format: str) -> None:
        self._node = node
        self._timed_format = timed_format
        self._connection = HTTPConnection(urlsplit(node.url).netloc, timeout=TIMEOUT_SECONDS)
        self._chunk = bytearray(CHUNK_BYTES)

    def close(self) -> None:
        self._connection.close()

    def fetch(self, sql: str) -> pa.Table:
        # Reconnect, because the server may have closed the connection while it sat idle during other engines' runs.
        self._connection.close()
        return pa.ipc.open_stream(self._send(sql, ARROW).read()).read_all()

    def run(self, sql: str) -> None:
        try:
            response = self._send(sql, self._timed_format)
        except ConnectionError:
            # The server may have closed the idle connection. The time to reconnect counts as Eddyline's.
            self._connection.close()
            response = self._send(sql, self._timed_format)
        # If the query fails after its reply has begun, the server breaks the connection and this read raises.
        while response.readinto(self._chunk):
            pass

    def usage(self, sql: str) -> Usage:
        most = "SELECT " + ", ".join(f"max({figure.name}) AS {figure.name}" for figure in fields(Usage))
        request = {"sql": f"{most} FROM system.queries WHERE sql = $sql", "params": {"sql": tables.named(sql)}}
        (row,) = Client(self._node.url).call("POST", "/v1/query", request)["rows"]
        if None in row.values():
            raise BenchmarkError(f"system.queries does not list {sql}")
        return Usage(**row)

    def parquet_files(self, table: str) -> list[Path]:
        """Files that hold exactly the table's rows, for other engines to read."""
        api = Client(self._node.url)
        hidden = "log_rows + removed_rows + tombstones + unsettled_rows"
        if api.column(f"SELECT {hidden} FROM system.tables WHERE name = '{table}'") != [0]:
            raise BenchmarkError(f"the loaded table {table} is no longer optimized; run with --reload")
        paths = api.column(f"SELECT path FROM system.files WHERE table_name = '{table}' ORDER BY id")
        return [self._node.data_dir / "store" / path for path in paths]

    def _send(self, sql: str, reply_format: str) -> HTTPResponse:
        body = json.dumps({"sql": tables.named(sql)}).encode()
        self._connection.request("POST", "/v1/query", body, {"Accept": reply_format, "Content-Type": JSON})
        response = self._connection.getresponse()
        if response.status != 200:
            raise BenchmarkError(f"{sql} answered {response.status}: {response.read().decode(errors='replace')}")
        return response


@contextmanager
def serving(node: Node, timed_format: str = JSON, announce: bool = True) -> Iterator[Eddyline]:
    """Starts the node, and stops it again. `announce` prints its process, for a profiler."""
    with node, closing(Eddyline(node, timed_format)) as engine:
        if announce:
            progress(f"Eddyline is process {node.pid}, at {node.url}, on {node.data_dir}")
        yield engine
        node.terminate()


@contextmanager
def all_serving(nodes: Mapping[str, Node]) -> Iterator[dict[str, dict[str, Eddyline]]]:
    """The nodes as the engines of a race."""
    with ExitStack() as stack:
        yield {name: {HTTP: stack.enter_context(serving(node))} for name, node in nodes.items()}

"""Rows as request bodies, and writers that send prepared requests and time them."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from itertools import islice
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

import duckdb
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from bench.answers import BenchmarkError
from harness.client import Api
from harness.exchange import Request
from harness.waiting import TIMEOUT_SECONDS

T = TypeVar("T")

NDJSON = "application/x-ndjson"
ARROW = "application/vnd.apache.arrow.stream"
# Adding this many days to any date of `reviews` moves it past the table's last date.
DAYS_LATER = 10_000


def batches(file: Path, rows_each: int, most: int | None = None, later: bool = False) -> Iterator[pa.RecordBatch]:
    """The first rows of a file. With `later`, they are reviews, and are dated after all that the file has."""
    with pq.ParquetFile(file) as source:
        for batch in islice(source.iter_batches(rows_each), most):
            yield _postdated(batch) if later else batch


def arrow_body(rows: pa.RecordBatch) -> bytes:
    body = pa.BufferOutputStream()
    with pa.ipc.new_stream(body, rows.schema) as writer:
        writer.write_batch(rows)
    return bytes(body.getvalue().to_pybytes())


def ndjson_bodies(parts: Sequence[pa.RecordBatch]) -> list[bytes]:
    """Encodes each batch as one NDJSON body. It uses DuckDB, since Python's `json` would outlast the timed run."""
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        database.register("source", pa.Table.from_batches(parts))
        database.execute("SET TimeZone = 'UTC'")
        values = ", ".join(map(_json_value, parts[0].schema))
        lines = database.execute(f"SELECT to_json(line) FROM (SELECT {values} FROM source) AS line")
        return ["".join(f"{line}\n" for (line,) in lines.fetchmany(part.num_rows)).encode() for part in parts]


def append(table: str, content_type: str, body: bytes) -> Request:
    return Request("POST", f"/v1/tables/{table}/rows", {"content-type": content_type}, body)


def send(api: Api, table: str, content_type: str, body: bytes) -> None:
    api.send(append(table, content_type, body))


@contextmanager
def connections(url: str, count: int) -> Iterator[list[Callable[[Request], None]]]:
    """Yields `count` functions that send requests, each on its own kept-alive connection.

    The functions never retry, so a request that succeeds has taken effect exactly once.
    """

    def sender(connection: HTTPConnection) -> Callable[[Request], None]:
        def exchange(request: Request) -> None:
            connection.request(request.method, request.target, request.body, dict(request.headers))
            response = connection.getresponse()
            reply = response.read()
            if response.status != 200:
                raise BenchmarkError(f"{request.method} {request.target} answered {response.status}: {reply!r:.500}")

        connection.connect()
        return exchange

    with ExitStack() as stack:
        opened = (HTTPConnection(urlsplit(url).netloc, timeout=TIMEOUT_SECONDS) for _ in range(count))
        yield [sender(stack.enter_context(closing(connection))) for connection in opened]


def timed(write: Callable[[T], object], item: T) -> float:
    start = time.perf_counter()
    write(item)
    return time.perf_counter() - start


def write_all(writers: Sequence[Callable[[T], object]], items: Sequence[T], interval: float = 0) -> list[float]:
    """Writes the items, dealt out to the writers in turn, and returns the seconds that each item took.

    Each writer has its own thread and writes one item at a time.
    Item `n` starts no earlier than `n * interval` seconds from now.
    """
    seconds, start = [0.0] * len(items), time.perf_counter()

    def work(writer: int) -> None:
        for number in range(writer, len(items), len(writers)):
            if (early := start + number * interval - time.perf_counter()) > 0:
                time.sleep(early)
            seconds[number] = timed(writers[writer], items[number])

    with ThreadPoolExecutor(len(writers)) as pool:
        list(pool.map(work, range(len(writers))))
    return seconds


def _json_value(column: pa.Field) -> str:
    """Times are in RFC 3339, as log shippers send them."""
    if pa.types.is_timestamp(column.type):
        return f"strftime({column.name}::TIMESTAMP, '%Y-%m-%dT%H:%M:%S.%fZ') AS {column.name}"
    return str(column.name)


def _postdated(batch: pa.RecordBatch) -> pa.RecordBatch:
    position = batch.schema.get_field_index("review_date")
    days = pc.add(batch.column(position).cast(pa.int32()), pa.scalar(DAYS_LATER, pa.int32()))
    return batch.set_column(position, batch.schema.field(position), days.cast(pa.date32()))

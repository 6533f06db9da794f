"""The tables that the node is strained with."""

import io
import json
import random
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import cache
from itertools import count

import pyarrow

from harness.client import PASSING_FAULTS, Api, ApiError, Client
from harness.exchange import Request

BATCH_ROWS = 50_000
TEXT_BYTES = 200_000
START = datetime(2026, 1, 1, tzinfo=UTC)
_TYPES = {
    "ts": "timestamp",
    "service": "string",
    "host": "string",
    "level": "string",
    "status": "int32",
    "ms": "float64",
}
_TYPES |= {"bytes": "int64", "user_id": "int64", "trace_id": "string", "message": "string", "attributes": "json"}
LOGS = {"columns": [{"name": name, "type": kind} for name, kind in _TYPES.items()], "clusterBy": ["ts"]}
TEXTS = {"columns": [{"name": "id", "type": "int64"}, {"name": "body", "type": "string"}]}
_WORDS = "accepted cache closed connection disk failed from order payment query replica request retry session slow user"


@cache
def _template(rows: int) -> bytes:
    """Returns one minute of log rows as NDJSON, with the placeholders `@minute@` and `@batch@` for `log_batch`."""
    dice, words = random.Random(16), _WORDS.split()

    def row(number: int) -> dict[str, object]:
        return {
            "ts": f"@minute@:{number * 60 / rows:09.6f}Z",
            "service": f"service-{int(dice.random() ** 2 * 40)}",
            "host": f"host-{dice.randrange(800)}",
            "level": dice.choices(["info", "debug", "warn", "error"], [70, 23, 4, 3])[0],
            "status": dice.choices([200, 404, 500], [90, 7, 3])[0],
            "ms": round(dice.expovariate(0.02), 2),
            "bytes": int(dice.expovariate(0.0003)),
            "user_id": dice.randrange(1_000_000),
            "trace_id": f"{dice.getrandbits(104):026x}@batch@",
            "message": f"{' '.join(dice.choices(words, k=8))} {dice.randrange(10**7)} in @batch@",
            "attributes": {
                "region": f"zone-{dice.randrange(5)}",
                "client": f"10.{dice.randrange(256)}.{dice.randrange(256)}.1",
            },
        }

    return "".join(json.dumps(row(number), separators=(",", ":")) + "\n" for number in range(rows)).encode()


def log_batch(table: str, number: int, rows: int = BATCH_ROWS, keys: int | None = None) -> Request:
    """Returns the request that appends batch `number`. If `keys` is set, trace ids repeat every `keys` batches."""
    minute = (START + timedelta(minutes=number)).strftime("%Y-%m-%dT%H:%M")
    body = _template(rows).replace(b"@minute@", minute.encode())
    body = body.replace(b"@batch@", b"%06d" % (number % keys if keys else number))
    return Request("POST", f"/v1/tables/{table}/rows", {"content-type": "application/x-ndjson"}, body)


def load_logs(api: Api, table: str, rows: int) -> None:
    api.put_table(table, LOGS)
    for number in range(-(-rows // BATCH_ROWS)):
        api.send(log_batch(table, number, min(rows, BATCH_ROWS)))


def load_texts(api: Api, table: str, rows: int) -> None:
    """Creates the table, and appends `rows` distinct texts of `TEXT_BYTES` each."""
    api.put_table(table, TEXTS)
    for first in range(0, rows, 50):
        ids, body = range(first, min(first + 50, rows)), io.BytesIO()
        batch = pyarrow.table({"id": list(ids), "body": [f"text {id:04x} " * (TEXT_BYTES // 10) for id in ids]})
        with pyarrow.ipc.new_stream(body, batch.schema) as writer:
            writer.write_table(batch)
        api.send(Request("POST", f"/v1/tables/{table}/rows", body=body.getvalue()))


@contextmanager
def writing(url: str, batch: Callable[[int], Request], writers: int, pause: float = 0) -> Iterator[Counter[str]]:
    """Appends batches in the background until the `with` block ends.

    Yields a counter of the stored rows, under the key "rows", and of the refusals, under their error codes.
    """
    stopping, numbers, lock = threading.Event(), count(), threading.Lock()
    tally: Counter[str] = Counter()
    failures: list[Exception] = []

    def write() -> None:
        try:
            while not stopping.wait(pause):
                request = batch(next(numbers))
                while not stopping.is_set():
                    try:
                        rows = Client(url).send(request).json()["rows"]
                    except ApiError as error:
                        if PASSING_FAULTS.get(error.status) != "overloaded":
                            raise
                        with lock:
                            tally[error.code] += 1
                        stopping.wait(float(error.headers["retry-after"]))
                    else:
                        with lock:
                            tally["rows"] += rows
                        break
        except Exception as error:
            failures.append(error)

    threads = [threading.Thread(target=write) for _ in range(writers)]
    for thread in threads:
        thread.start()
    try:
        yield tally
    finally:
        stopping.set()
        for thread in threads:
            thread.join()
    assert not failures, failures

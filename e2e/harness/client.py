"""The HTTP API, as a client that sends each request once and as one that retries."""

import json
import random
import ssl
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

from harness.exchange import NO_REPLY, Reply, Request, exchange
from harness.waiting import TIMEOUT_SECONDS, wait_until

Row = Mapping[str, Any]
PASSING_FAULTS = {429: "overloaded", 503: "unavailable"}


class ApiError(Exception):
    def __init__(self, request: Request, reply: Reply) -> None:
        super().__init__(f"{request.method} {request.target}: {reply.status} {reply.body.decode(errors='replace')}")
        self.status = reply.status
        self.headers = reply.headers
        self.details: dict[str, Any] = reply.json()["error"] if reply.body.startswith(b"{") else {}
        self.code: str = self.details.get("code", "")
        self.message: str = self.details.get("message", "")


def refusal(call: Callable[[], object]) -> ApiError:
    """Runs `call`, and returns the `ApiError` that it raises. Fails if it raises none."""
    try:
        outcome = call()
    except ApiError as error:
        return error
    raise AssertionError(f"the request should have been refused, but gave {outcome}")


def append_request(table: str, stream: str | None, rows: Iterable[Row], **query: int | str | None) -> Request:
    path = f"/v1/tables/{table}/rows" if stream is None else f"/v1/tables/{table}/streams/{stream}/rows"
    given = urlencode({name: value for name, value in query.items() if value is not None})
    body = "".join(json.dumps(row) + "\n" for row in rows).encode()
    return Request("POST", f"{path}?{given}".rstrip("?"), {"content-type": "application/x-ndjson"}, body)


class Api(ABC):
    """Each method returns on success, and raises `ApiError` on any other reply."""

    @abstractmethod
    def send(self, request: Request) -> Reply: ...

    def call(self, method: str, path: str, body: object = None) -> Any:
        request = Request(method, path)
        if body is not None:
            request = Request(method, path, {"content-type": "application/json"}, json.dumps(body).encode())
        reply = self.send(request)
        return reply.json() if reply.body else None

    def put_table(self, table: str, spec: Mapping[str, Any]) -> Any:
        return self.call("PUT", f"/v1/tables/{table}", spec)

    def table(self, table: str) -> Any:
        return self.call("GET", f"/v1/tables/{table}")

    def status(self, table: str) -> Any:
        return self.table(table)["status"]

    def drop_table(self, table: str) -> None:
        self.call("DELETE", f"/v1/tables/{table}")

    def purge_table(self, table: str) -> None:
        self.call("DELETE", f"/v1/tables/{table}?purge=true")

    def optimize(self, table: str) -> None:
        self.call("POST", f"/v1/tables/{table}/optimize")

    def verify(self, table: str) -> None:
        found = self.call("POST", f"/v1/tables/{table}/verify")
        assert found["rowsStored"] > 0 and not found["problems"], found

    def put_stream(self, table: str, stream: str, stream_type: str = "committed", **spec: str) -> Any:
        return self.call("PUT", f"/v1/tables/{table}/streams/{stream}", {"type": stream_type, **spec})

    def stream(self, table: str, stream: str) -> Any:
        return self.call("GET", f"/v1/tables/{table}/streams/{stream}")

    def delete_stream(self, table: str, stream: str) -> None:
        self.call("DELETE", f"/v1/tables/{table}/streams/{stream}")

    def streams(self, table: str) -> Any:
        return self.call("GET", f"/v1/tables/{table}/streams")["streams"]

    def append(
        self,
        table: str,
        stream: str | None,
        rows: Iterable[Row],
        offset: int | None = None,
        checkpoint: str | None = None,
    ) -> Reply:
        """Appends the rows to `stream`, or to the default stream if `stream` is `None`."""
        return self.send(append_request(table, stream, rows, offset=offset, checkpoint=checkpoint))

    def flush(self, table: str, stream: str, offset: int) -> Any:
        return self.call("POST", f"/v1/tables/{table}/streams/{stream}/flush", {"offset": offset})

    def finalize(self, table: str, stream: str) -> Any:
        return self.call("POST", f"/v1/tables/{table}/streams/{stream}/finalize")

    def commit(self, table: str, streams: Sequence[str]) -> Any:
        return self.call("POST", f"/v1/tables/{table}/commit", {"streams": streams})

    def execute(self, sql: str) -> None:
        self.call("POST", "/v1/query", {"sql": sql})

    def query(self, sql: str) -> list[tuple[Any, ...]]:
        reply = self.call("POST", "/v1/query", {"sql": sql})
        return [tuple(row[column["name"]] for column in reply["columns"]) for row in reply["rows"]]

    def column(self, sql: str) -> list[Any]:
        return [value for (value,) in self.query(sql)]

    def count(self, table: str) -> int:
        return int(self.column(f"SELECT count(*) FROM {table}")[0])

    def change(self, sql: str) -> int:
        """Runs a DELETE or an UPDATE, and returns how many rows it changed."""
        (row,) = self.call("POST", "/v1/query", {"sql": sql})["rows"]
        return int(row["rows"])

    def open_read(self, table: str, **request: object) -> Any:
        return self.call("POST", f"/v1/tables/{table}/reads", request)

    def read_part(self, table: str, read: str, part: int, offset: int = 0) -> bytes:
        """Returns one part of a bulk read, as an Arrow stream."""
        target = f"/v1/tables/{table}/reads/{read}/parts/{part}?offset={offset}"
        return self.send(Request("GET", target, {"accept": "application/vnd.apache.arrow.stream"})).body

    def close_read(self, table: str, read: str) -> None:
        self.call("DELETE", f"/v1/tables/{table}/reads/{read}")


@dataclass(frozen=True)
class Client(Api):
    """Sends each request once, to one node."""

    url: str
    token: str | None = None
    tls: ssl.SSLContext | None = None
    timeout: float = TIMEOUT_SECONDS

    def send(self, request: Request) -> Reply:
        credentials = {"authorization": f"Bearer {self.token}"} if self.token else {}
        sent = Request(request.method, request.target, {**request.headers, **credentials}, request.body)
        reply = exchange(self.url, sent, self.timeout, self.tls)
        if reply.status >= 300:
            raise ApiError(request, reply)
        return reply

    def is_ready(self) -> bool:
        return exchange(self.url, Request("GET", "/readyz"), self.timeout, self.tls).status == 200

    def metric(self, name: str, **labels: str) -> float:
        """Returns the sum of the metric over all its series that have these labels."""
        total = 0.0
        for line in self.send(Request("GET", "/metrics")).body.decode().splitlines():
            series, _, value = line.rpartition(" ")
            if series.partition("{")[0] == name and all(f'{key}="{text}"' in series for key, text in labels.items()):
                total += float(value)
        return total


class RetryingClient(Api):
    """Sends each attempt to a random one of `urls()`. It retries after a transient error or a missing reply."""

    def __init__(self, urls: Callable[[], Sequence[str]], attempt_timeout: float = TIMEOUT_SECONDS) -> None:
        # For each attempt that failed: the error's code, or "no reply".
        self.faults: list[str] = []
        self._urls = urls
        self._attempt_timeout = attempt_timeout

    def send(self, request: Request) -> Reply:
        deadline = time.monotonic() + 2 * TIMEOUT_SECONDS
        while True:
            url = random.choice(wait_until(self._urls, "a server to send to"))
            try:
                return Client(url, timeout=self._attempt_timeout).send(request)
            except ApiError as error:
                if PASSING_FAULTS.get(error.status) != error.code or time.monotonic() > deadline:
                    raise
                assert "retry-after" in error.headers, f"no Retry-After on {error}"
                self.faults.append(error.code)
            except NO_REPLY:
                if time.monotonic() > deadline:
                    raise
                self.faults.append("no reply")
            time.sleep(0.05)

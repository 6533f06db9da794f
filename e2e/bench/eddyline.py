"""Eddyline as a user meets it: the `load` command, and queries over HTTP."""

import json
import subprocess
import time
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

from bench.answers import Answer, BenchmarkError
from harness.environment import child_environment
from harness.node import Node

# This timeout only catches a hang. It is long because `optimize` rewrites a whole table in one request.
TIMEOUT_SECONDS = 3_600


@dataclass(frozen=True)
class Load:
    load_seconds: float
    optimize_seconds: float
    # The server's peak resident memory, from its start to the end of `optimize`.
    peak_resident_bytes: int
    rows: int
    stored_bytes: int


class Client:
    """An HTTP client with one kept-alive connection. Its overhead is low enough to time replies of a millisecond."""

    def __init__(self, url: str) -> None:
        self._connection = HTTPConnection(urlsplit(url).netloc, timeout=TIMEOUT_SECONDS)

    def close(self) -> None:
        self._connection.close()

    def request(self, method: str, path: str, body: bytes | None = None) -> bytes:
        headers = {"Accept": "application/json"} | ({"Content-Type": "application/json"} if body else {})
        self._connection.request(method, path, body, headers)
        response = self._connection.getresponse()
        reply = response.read()
        if response.status // 100 != 2:
            raise BenchmarkError(f"{method} {path} answered {response.status}: {reply.decode(errors='replace')}")
        if response.will_close:
            raise BenchmarkError(f"the server closed the connection after {method} {path}")
        return reply

    def query(self, sql: str) -> Answer:
        body = json.dumps({"sql": sql}).encode()
        start = time.perf_counter()
        raw_reply = self.request("POST", "/v1/query", body)
        seconds = time.perf_counter() - start
        reply = json.loads(raw_reply)
        names = [column["name"] for column in reply["columns"]]
        rows = [tuple(row[name] for name in names) for row in reply["rows"]]
        return Answer(rows, seconds, reply["stats"]["bytesRead"])


def load(binary: Path, node: Node, *arguments: str) -> None:
    command = [str(binary), "load", "--url", node.url, *arguments]
    # The command's output is sent to standard error, because standard output is reserved for the report.
    if status := subprocess.run(command, env=child_environment(), stdin=subprocess.DEVNULL, stdout=2).returncode:
        raise BenchmarkError(f"eddyline load exited with status {status}; the server's log is {node.log_path}")


def version(binary: Path) -> str:
    return subprocess.check_output([binary, "--version"], env=child_environment(), text=True).strip()

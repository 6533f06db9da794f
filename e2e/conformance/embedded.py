"""The Eddyline node under test."""

import json
import re
from decimal import Decimal
from enum import StrEnum
from http.client import HTTPConnection
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from conformance.libpq import Libpq
from conformance.reference import Table
from conformance.replies import Answer, Failure, Refusal
from harness.client import Client
from harness.cluster import STILL, command_line
from harness.exchange import NO_REPLY, Request
from harness.node import Node
from harness.sql_clients import PG_LISTEN, url_of
from harness.waiting import TIMEOUT_SECONDS

# Matches internals that no error message may show: a few telltale words, and the patterns of Rust's debug output.
LEAK = re.compile(
    r"(?i:internal error|panic|datafusion)"
    r"|\b[A-Z]\w+ \{ \w+:|\.rs:\d|\b(?:Some|\w+Error|U?Int\d+|Float\d+|Decimal\d+|Utf8\w*|Boolean)\("
    r"|\b(?:Timestamp|Interval|Duration)\((?:[A-Z][a-z]|[nµm]?s\b)"
)


class Layout(StrEnum):
    """Where a table's rows are."""

    LOG = "log"
    FILES = "files"
    SPLIT = "split"


class Protocol(StrEnum):
    HTTP = "http"
    POSTGRES = "postgres"


class Embedded:
    """A node that converts no rows by itself, and a connection for each protocol that stays open."""

    def __init__(self, binary: Path, directory: Path, protocol: Protocol) -> None:
        self._protocol = protocol
        self._node = Node(binary, directory, *command_line(STILL), *PG_LISTEN)
        self._start()
        self._log = self._node.log_path.open("rb")

    def close(self) -> None:
        self._stop()
        self._log.close()

    def create(self, table: Table, layout: Layout, cluster_by: list[str]) -> None:
        self._api.put_table(table.name, {"columns": table.columns, "clusterBy": cluster_by})
        rows = table.json_rows
        in_files = {Layout.LOG: 0, Layout.FILES: len(rows), Layout.SPLIT: len(rows) // 2}[layout]
        if rows[:in_files]:
            self._append(table.name, rows[:in_files])
            self._api.optimize(table.name)
        if rows[in_files:]:
            self._append(table.name, rows[in_files:])

    def drop(self, table: str) -> None:
        self._api.drop_table(table)

    def run(self, sql: str) -> Answer | Refusal | Failure:
        try:
            reply = self._query(sql) if self._protocol == Protocol.HTTP else self._libpq.run(sql)
        except NO_REPLY as error:
            reply = Failure(f"no reply: {error!r}")
            # Restart the node, because it may be dead or still busy with the statement.
            self._stop()
            self._start()
        logged = self._log.read()
        if (start := logged.find(b"panicked")) >= 0:
            return Failure(logged[start : start + 300].decode(errors="replace").strip())
        return Failure(reply.message) if isinstance(reply, Refusal) and LEAK.search(reply.message) else reply

    def _start(self) -> None:
        self._node.start()
        self._api = Client(self._node.url)
        self._connection = HTTPConnection(urlsplit(self._node.url).netloc, timeout=TIMEOUT_SECONDS)
        self._libpq = Libpq(url_of(self._node))

    def _stop(self) -> None:
        self._connection.close()
        self._libpq.close()
        self._node.close()

    def _append(self, table: str, rows: list[str]) -> None:
        headers = {"content-type": "application/x-ndjson"}
        self._api.send(Request("POST", f"/v1/tables/{table}/rows", headers, "\n".join(rows).encode()))

    def _query(self, sql: str) -> Answer | Refusal | Failure:
        self._connection.request("POST", "/v1/query", sql.encode(), {"content-type": "text/plain"})
        response = self._connection.getresponse()
        body = response.read()
        try:
            reply = json.loads(body, parse_float=Decimal, object_pairs_hook=_first_of_each_key)
        except ValueError:
            return Failure(f"{response.status}, not JSON: {body[:300]!r}")
        if response.status == 200:
            names = [column["name"] for column in reply["columns"]]
            rows = [tuple([row[name] for name in names]) for row in reply["rows"]]
            return Answer([column["type"] for column in reply["columns"]], rows)
        message = reply["error"]["message"]
        return Failure(f"{response.status} {message}") if response.status >= 500 else Refusal(message)


def _first_of_each_key(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    return dict(reversed(pairs))

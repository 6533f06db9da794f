"""One HTTP request and its reply."""

import json
import ssl
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from harness.waiting import TIMEOUT_SECONDS

# After one of these, the request may or may not have taken effect.
NO_REPLY = (OSError, HTTPException)


@dataclass(frozen=True)
class Request:
    method: str
    # The path and the query, escaped.
    target: str
    # Header names are in lower case, here and in `Reply`.
    headers: Mapping[str, str] = field(default_factory=dict)
    body: bytes = field(default=b"", repr=False)


@dataclass(frozen=True)
class Reply:
    status: int
    headers: Mapping[str, str] = field(default_factory=dict)
    body: bytes = b""

    def json(self) -> Any:
        return json.loads(self.body)


def exchange(url: str, request: Request, timeout: float = TIMEOUT_SECONDS, tls: ssl.SSLContext | None = None) -> Reply:
    """Sends the request once. It opens a new connection, so that a stale connection can never cause a failure."""
    address = urlsplit(url)
    # A URL may come from a node's reply rather than from the test, so check that it is on loopback.
    assert address.hostname == "127.0.0.1", f"{url} is not on loopback"
    if address.scheme == "https":
        connection: HTTPConnection = HTTPSConnection(address.netloc, timeout=timeout, context=tls)
    else:
        connection = HTTPConnection(address.netloc, timeout=timeout)
    with closing(connection):
        connection.request(request.method, request.target, request.body or None, dict(request.headers))
        reply = connection.getresponse()
        return Reply(reply.status, {name.lower(): value for name, value in reply.getheaders()}, reply.read())

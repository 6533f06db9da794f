"""A proxy between one node and MinIO, which counts the node's requests and injects faults."""

import threading
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Self

from harness.exchange import Reply, Request
from harness.minio import Minio
from harness.waiting import TIMEOUT_SECONDS, wait_until

Forward = Callable[[Request], Reply]
# A fault gets each request and returns the reply. It may ask the store through its `Forward` argument. Returning `None`
# closes the connection with no reply.
Fault = Callable[[Request, Forward], Reply | None]


def no_fault(request: Request, forward: Forward) -> Reply:
    return forward(request)


def is_log_put(request: Request) -> bool:
    return request.method == "PUT" and request.target.endswith(".entry")


def is_file_put(request: Request) -> bool:
    return request.method == "PUT" and ".parquet" in request.target


def is_file_get(request: Request) -> bool:
    return request.method == "GET" and ".parquet" in request.target


def s3_error(status: int, code: str) -> Reply:
    body = f"<Error><Code>{code}</Code><Message>injected by the test</Message></Error>"
    return Reply(status, {"content-type": "application/xml"}, body.encode())


class Hold:
    """A fault that delays the matching requests until `release`, as a stalled network would."""

    def __init__(self, matches: Callable[[Request], bool]) -> None:
        self.requests: list[Request] = []
        self._matches = matches
        self._replies: list[Reply] = []
        self._released = threading.Event()

    def __call__(self, request: Request, forward: Forward) -> Reply | None:
        if self._released.is_set() or not self._matches(request):
            return forward(request)
        self.requests.append(request)
        if not self._released.wait(5 * TIMEOUT_SECONDS):
            return None
        reply = forward(request)
        self._replies.append(reply)
        return reply

    def wait_for_request(self) -> Request:
        return wait_until(lambda: self.requests, "a request to hold")[0]

    def release(self) -> list[Reply]:
        """Lets the held requests through, and returns the store's replies to them."""
        self._released.set()
        wait_until(lambda: len(self._replies) == len(self.requests), "the store to answer the held requests")
        return self._replies


class Proxy(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, minio: Minio, fault: Fault = no_fault) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.fault = fault
        # "METHOD target" for every request so far.
        self.requests: list[str] = []
        self.log_puts = 0
        self.most_log_puts_in_flight = 0
        self._log_puts_in_flight = 0
        self._minio = minio
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def answer(self, request: Request) -> Reply | None:
        """Records the request, and returns the fault's reply.

        A log PUT stops counting as in flight before its reply is sent, so `most_log_puts_in_flight` is never too high.
        """
        counts = is_log_put(request)
        with self._lock:
            self.requests.append(f"{request.method} {request.target}")
            self.log_puts += counts
            self._log_puts_in_flight += counts
            self.most_log_puts_in_flight = max(self.most_log_puts_in_flight, self._log_puts_in_flight)
        try:
            return self.fault(request, self._minio.send)
        finally:
            with self._lock:
                self._log_puts_in_flight -= counts


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Proxy

    def handle(self) -> None:
        # The tests kill nodes in the middle of requests.
        with suppress(ConnectionError):
            super().handle()

    def relay(self) -> None:
        headers = {name.lower(): value for name, value in self.headers.items()}
        assert "transfer-encoding" not in headers, "the proxy reads only bodies of a known length"
        length = int(headers.get("content-length", 0))
        request = Request(self.command, self.path, headers, self.rfile.read(length))
        reply = self.server.answer(request) if len(request.body) == length else None
        if reply is None:
            self.close_connection = True
            return
        self.send_response_only(reply.status)
        # The store's own content-length wins, because for a HEAD it is the object's length although the body is empty.
        for name, value in {"content-length": str(len(reply.body)), **reply.headers}.items():
            if name not in ("connection", "transfer-encoding"):
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(reply.body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

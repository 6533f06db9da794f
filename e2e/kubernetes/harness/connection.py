"""HTTP to a Service or a pod, at the address that Kubernetes gave it."""

import ssl
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from harness.client import Api, ApiError
from harness.exchange import NO_REPLY, Reply, Request
from harness.waiting import TIMEOUT_SECONDS
from kubernetes.harness.namespace import Object, name_of

NODE_PORT = 8740


@dataclass(frozen=True)
class Connection(Api):
    """Sends each request once, to a Service or a pod.

    Its address comes from the Kubernetes object and never from a URL, so no reply can point it outside the cluster.
    """

    service_or_pod: Object
    token: str | None = None
    tls: ssl.SSLContext | None = None

    def send(self, request: Request) -> Reply:
        reply = self.exchange(request)
        if reply.status >= 300:
            raise ApiError(request, reply)
        return reply

    def exchange(self, request: Request) -> Reply:
        target = self.service_or_pod
        address = target["spec"]["clusterIP"] if target["kind"] == "Service" else target["status"]["podIP"]
        credentials = {"authorization": f"Bearer {self.token}"} if self.token else {}
        with closing(HTTPConnection(address, NODE_PORT, timeout=TIMEOUT_SECONDS)) as connection:
            connection.connect()
            if self.tls:
                host = f"{name_of(target)}.{target['metadata']['namespace']}.svc"
                connection.sock = self.tls.wrap_socket(connection.sock, server_hostname=host)
            connection.request(request.method, request.target, request.body or None, {**request.headers, **credentials})
            reply = connection.getresponse()
            return Reply(reply.status, {name.lower(): value for name, value in reply.getheaders()}, reply.read())

    def answers(self, path: str = "/readyz") -> bool:
        try:
            return self.exchange(Request("GET", path)).status == 200
        except NO_REPLY:
            return False

    def is_known(self) -> bool:
        """Whether the token is accepted."""
        return self.exchange(Request("GET", "/v1/settings")).status != 401

    def metrics(self) -> dict[str, float]:
        return parse_metrics(self.send(Request("GET", "/metrics")).body.decode())

    def explain(self, sql: str) -> str:
        return "\n".join(self.column(f"EXPLAIN {sql}"))


def parse_metrics(text: str) -> dict[str, float]:
    """Each series, as NAME{LABELS}, and its value."""
    samples = (line.rpartition(" ") for line in text.splitlines() if line and not line.startswith("#"))
    return {series: float(value) for series, _, value in samples}


@contextmanager
def on_loopback(connection: Connection) -> Iterator[str]:
    """Yields a loopback URL that relays requests to `connection`, for clients that accept only loopback.

    If `connection` gets no reply, the client gets none either.
    """

    class Relay(BaseHTTPRequestHandler):
        def relay(self) -> None:
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            headers = {name.lower(): value for name, value in self.headers.items() if name.lower() != "host"}
            try:
                reply = connection.exchange(Request(self.command, self.path, headers, body))
            except NO_REPLY:
                return
            self.send_response_only(reply.status)
            for name in {"content-type", "retry-after"} & set(reply.headers):
                self.send_header(name, reply.headers[name])
            self.send_header("content-length", str(len(reply.body)))
            self.end_headers()
            self.wfile.write(reply.body)

        do_GET = do_PUT = do_POST = relay

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Relay) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()

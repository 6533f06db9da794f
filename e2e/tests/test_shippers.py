"""Real log shippers fill a table that does not exist, while the server is killed and started again."""

import os
import socket
import subprocess
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from elasticsearch import AuthenticationException, Elasticsearch, helpers
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.log_exporter import OTLPLogExporter
from opentelemetry.logs import SeverityNumber
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import BatchLogRecordProcessor
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider

from harness.client import Client
from harness.credentials import token_of, write_tokens
from harness.environment import child_environment
from harness.manual import filled_in, left_to
from harness.node import Node
from harness.services import free_port
from harness.waiting import TIMEOUT_SECONDS, wait_until

HALF = 300
TOKEN = token_of("shipper")


@pytest.fixture
def node(binary: Path, tmp_path: Path) -> Iterator[Node]:
    grants = {
        "admin": {"rights": "admin"},
        "shipper": {"rights": "append", "tables": ["otel_logs", "app_logs", "syslog"]},
        "wide": {"rights": "append"},
    }
    write_tokens(tmp_path / "tokens", grants)
    flags = ("--tokens", str(tmp_path / "tokens"), "--listen", f"127.0.0.1:{free_port()}")
    with Node(binary, tmp_path / "node", *flags) as started:
        yield started


def admin(node: Node) -> Client:
    return Client(node.url, token_of("admin"))


def ship_through_a_restart(node: Node, table: str, ship: Callable[[range], object]) -> None:
    """`ship` sends the message "line N" for each number. It gets the second half while the server is down."""

    def has(count: int) -> bool:
        exists = table in admin(node).column("SELECT name FROM system.tables")
        messages = admin(node).column(f"SELECT DISTINCT trim(message) FROM {table}") if exists else []
        return set(messages) == {f"line {n}" for n in range(count)}

    ship(range(HALF))
    wait_until(lambda: has(HALF), "the first half")
    node.kill()
    with ThreadPoolExecutor() as pool:
        # Proves that the shipper meets the outage.
        with socket.create_server(("127.0.0.1", int(node.url.rpartition(":")[2]))) as dead:
            shipping = pool.submit(ship, range(HALF, 2 * HALF))
            dead.settimeout(TIMEOUT_SECONDS)
            dead.accept()[0].close()
        node.start()
        shipping.result()
    wait_until(lambda: has(2 * HALF), "the second half")
    assert admin(node).count(f"{table}_rejected") == 0


def test_the_opentelemetry_sdk(node: Node) -> None:
    exporter = OTLPLogExporter(
        f"{node.url}/v1/otlp/v1/logs",
        headers={"authorization": f"Bearer {TOKEN}"},
        timeout=TIMEOUT_SECONDS,
        compression=Compression.Gzip,
    )
    provider = LoggerProvider(Resource({"service.name": "cart"}), shutdown_on_exit=False)
    provider.add_log_record_processor(BatchLogRecordProcessor(exporter))
    logger = provider.get_logger("shop")
    traces = []

    def ship(numbers: range) -> None:
        with TracerProvider().get_tracer("test").start_as_current_span("span") as span:
            traces.append(f"{span.get_span_context().trace_id:032x}")
            for n in numbers:
                attributes = {"n": -n, "tags": ["é", "b"], "ratio": 0.5}
                logger.emit(body=f"line {n}", severity_number=SeverityNumber.ERROR, attributes=attributes)
        provider.force_flush()

    try:
        ship_through_a_restart(node, "otel_logs", ship)
    finally:
        provider.shutdown()
    ((level, service, trace, attributes),) = admin(node).query(
        "SELECT level, service, trace_id, attributes FROM otel_logs WHERE has_phrase(message, 'line 7')"
    )
    assert (level, service, trace) == ("ERROR", "cart", traces[0])
    assert attributes.items() >= {"n": -7, "tags": ["é", "b"], "ratio": 0.5, "otel.scope.name": "shop"}.items()


def test_the_elasticsearch_client(node: Node) -> None:
    url = f"{node.url}/v1/elastic"
    client = Elasticsearch(url, basic_auth=("anyone", TOKEN), http_compress=True, max_retries=200, retry_backoff_base=1)
    assert client.ping() and client.info()["version"]["number"]
    with pytest.raises(AuthenticationException):
        Elasticsearch(url, basic_auth=("anyone", "wrong")).info()

    def ship(numbers: range) -> None:
        documents = ({"_index": "app-logs", "message": f"line {n}", "user": {"id": n}} for n in numbers)
        assert helpers.bulk(client, documents, chunk_size=100) == (HALF, [])

    ship_through_a_restart(node, "app_logs", ship)
    assert admin(node).column("SELECT DISTINCT message FROM app_logs WHERE attributes.user.id = 7") == ["line 7"]

    documents = [{"_index": "app-logs", "@timestamp": "soon"}, {"_index": "private", "n": 1}, {"_index": "app-logs"}]
    stored, errors = helpers.bulk(client, documents, raise_on_error=False)
    assert (stored, [error["index"]["status"] for error in errors]) == (1, [400, 403])
    assert "private" not in admin(node).column("SELECT name FROM system.tables")


def test_rsyslog_as_the_manual_configures_it(request: pytest.FixtureRequest, node: Node, tmp_path: Path) -> None:
    root, inbox = Path(os.environ["EDDYLINE_E2E_RSYSLOG"]), tmp_path / "socket"
    (modules,) = root.glob("usr/lib/*/rsyslog")
    (block,) = left_to(request.node.name)
    output = filled_in(block.text, {"8740": node.url.rpartition(":")[2], "TOKEN": TOKEN})
    source = f'module(load="imuxsock" sysSock.use="off")\ninput(type="imuxsock" socket="{inbox}")'
    (tmp_path / "rsyslog.conf").write_text(
        f'global(workDirectory="{tmp_path}" processInternalMessages="off")\n{source}\n{output}'
    )
    command = [root / "usr/sbin/rsyslogd", "-n", "-iNONE", "-f", tmp_path / "rsyslog.conf", "-M", modules]

    def ship(numbers: range) -> None:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            for n in numbers:
                sender.sendto(f"<11>cart: line {n}".encode(), str(inbox))

    with subprocess.Popen(command, env=child_environment({"LD_LIBRARY_PATH": str(modules.parent)})) as rsyslog:
        try:
            wait_until(inbox.exists, "rsyslog's socket")
            ship_through_a_restart(node, "syslog", ship)
        finally:
            rsyslog.kill()
    assert admin(node).query("SELECT DISTINCT level, service FROM syslog") == [("err", "cart")]


def test_a_token_for_all_tables_creates_only_so_many(node: Node) -> None:
    client = Elasticsearch(f"{node.url}/v1/elastic", bearer_auth=token_of("wide"), request_timeout=TIMEOUT_SECONDS)
    documents = ({"_index": f"t{n}", "message": "m"} for n in range(130))
    stored, errors = helpers.bulk(client, documents, chunk_size=1, raise_on_error=False)
    assert (stored, len(errors), admin(node).count("system.tables")) == (128, 2, 256)
    assert "an admin must create" in errors[0]["index"]["error"]["reason"]

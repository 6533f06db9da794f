"""A request that exceeds a limit gets a refusal that names the limit, and a node with little memory keeps working."""

import io
import json
import resource
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from http.client import HTTPResponse, IncompleteRead
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import pyarrow
import pyarrow.parquet
import pytest

from harness.client import Client, RetryingClient, refusal
from harness.commands import Commands
from harness.confinement import WORKER_THREADS, busy_query_threads, capped_node
from harness.exchange import Request
from harness.node import Node
from harness.waiting import TIMEOUT_SECONDS, wait_until

MIB = 1 << 20
HEADROOM_BYTES = 768 * MIB
MAX_BODY_BYTES = 64 * MIB
SMALL_BODY_BYTES = 8 * MIB
MAX_CONNECTIONS = 10_000
MAX_RUNNING_QUERIES = 64
STALL_SECONDS = 120
SPEC = {"columns": [{"name": "v", "type": "string"}]}
ROWS = "/v1/tables/t/rows"
SERIES = "generate_series(1, 1000000000000)"
ENDLESS_WORK = f"SELECT sum(value) FROM {SERIES}"
ENDLESS_RESULT = f"SELECT repeat('a', 100) FROM {SERIES}"
HEALTH = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"

# Opens a connection and sends these bytes.
Connect = Callable[[bytes], socket.socket]
# Lowers the limit on a body's size, because an unoptimized binary takes many seconds to decode a body
# of the default size.
with_small_bodies = pytest.mark.parametrize("flags", [("--max-body-bytes", str(SMALL_BODY_BYTES))], ids=["small"])


@pytest.fixture
def flags() -> tuple[str, ...]:
    return ()


@pytest.fixture
def query_memory() -> str:
    return "64Mi"


@pytest.fixture
def node(binary: Path, tmp_path: Path, flags: tuple[str, ...], query_memory: str) -> Iterator[Node]:
    """Yields a node with capped memory and the table `t`. After the test, the node must still accept a row."""
    with capped_node(binary, tmp_path, HEADROOM_BYTES, "--query-memory", query_memory, *flags) as capped:
        client = Client(capped.url)
        client.put_table("t", SPEC)
        yield capped
        assert capped.running, capped.log()
        client.append("t", None, [{"v": "last"}])


@pytest.fixture
def client(node: Node) -> Client:
    return Client(node.url)


@pytest.fixture
def connect(node: Node) -> Iterator[Connect]:
    with ExitStack() as connections:

        def send(content: bytes) -> socket.socket:
            address = ("127.0.0.1", urlsplit(node.url).port)
            connection = connections.enter_context(socket.create_connection(address, TIMEOUT_SECONDS))
            connection.sendall(content)
            return connection

        yield send


def post_head(target: str, *headers: str) -> bytes:
    return "\r\n".join([f"POST {target} HTTP/1.1", "Host: localhost", *headers, "", ""]).encode()


def query_request(sql: str) -> bytes:
    accept = "Accept: application/vnd.apache.arrow.stream"
    return post_head("/v1/query", accept, f"Content-Length: {len(sql)}") + sql.encode()


def reply_on(connection: socket.socket) -> HTTPResponse:
    """Reads the status line and the headers of a reply, and leaves its body unread."""
    reply = HTTPResponse(connection)
    reply.begin()
    return reply


def is_silent(connection: socket.socket) -> bool:
    """Whether the node has neither answered nor closed."""
    connection.setblocking(False)
    try:
        connection.recv(1, socket.MSG_PEEK)
    except BlockingIOError:
        return True
    finally:
        connection.settimeout(TIMEOUT_SECONDS)
    return False


def states_of(client: Client, sql: str) -> list[str]:
    request = {"sql": "SELECT state FROM system.queries WHERE sql = $sql", "params": {"sql": sql}}
    return [row["state"] for row in client.call("POST", "/v1/query", request)["rows"]]


def assert_too_large(client: Client, request: Request, limit: int) -> None:
    error = refusal(partial(client.send, request))
    assert (error.status, error.code, error.details["limit"]) == (413, "too_large", limit)
    assert str(limit) in error.message


def assert_no_trace(client: Client) -> None:
    assert client.count("t") == 0
    wait_until(lambda: client.metric("eddyline_append_memory_bytes") == 0, "the memory for appends to be free")


def test_oversized_body_is_refused_before_it_is_sent(client: Client, connect: Connect) -> None:
    for target, limit in ((ROWS, MAX_BODY_BYTES), ("/v1/query", MIB), ("/v1/tables/t/commit", MIB)):
        for length in (limit + 1, 1 << 40):
            with reply_on(connect(post_head(target, f"Content-Length: {length}"))) as reply:
                assert (reply.status, json.load(reply)["error"]["limit"]) == (413, limit)
    assert_no_trace(client)


def test_body_of_unknown_length_is_refused_before_it_ends(client: Client, connect: Connect) -> None:
    connection = connect(post_head(ROWS, "Transfer-Encoding: chunked"))
    for size in [MIB] * (MAX_BODY_BYTES // MIB) + [1]:
        connection.sendall(b"%x\r\n%b\r\n" % (size, b"a" * size))
    with reply_on(connection) as reply:
        assert (reply.status, json.load(reply)["error"]["limit"]) == (413, MAX_BODY_BYTES)
    assert_no_trace(client)


def test_body_of_the_largest_size_is_taken(client: Client) -> None:
    row = b'{"v": "a"}'.ljust(MIB - 1) + b"\n"
    request = Request("POST", ROWS, {"content-type": "application/x-ndjson"}, row * (MAX_BODY_BYTES // MIB))
    assert client.send(request).json() == {"rows": MAX_BODY_BYTES // MIB}


def compressed(content: bytes, codec: str) -> bytes:
    return bytes(pyarrow.compress(content, codec))


def gigabytes(codec: str) -> bytes:
    return compressed(b"a" * MIB, codec) * 4096


@with_small_bodies
@pytest.mark.parametrize("codec", ["gzip", "zstd"])
def test_body_that_expands_to_gigabytes_is_refused(client: Client, codec: str) -> None:
    assert_too_large(client, Request("POST", ROWS, {"content-encoding": codec}, gigabytes(codec)), SMALL_BODY_BYTES)
    assert_no_trace(client)


def test_load_refuses_a_row_that_expands_to_gigabytes(client: Client, eddyline: Commands, tmp_path: Path) -> None:
    (tmp_path / "rows.zst").write_bytes(compressed(b'{"v": "a"}\n{"v": "', "zstd") + gigabytes("zstd"))
    assert f"over the limit of {1 << 30}" in eddyline.fail("load", "--url", client.url, "t", "rows.zst").text
    assert_no_trace(client)


def as_arrow(table: Any, sink: io.BytesIO) -> None:
    with pyarrow.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)


@with_small_bodies
@pytest.mark.parametrize(
    "write", [as_arrow, partial(pyarrow.parquet.write_table, store_schema=False)], ids=["arrow", "parquet"]
)
def test_dictionary_that_expands_to_gigabytes_is_refused(client: Client, write: Callable[..., None]) -> None:
    values, body = pyarrow.DictionaryArray.from_arrays([0] * 8192, ["a" * (MIB // 2)]), io.BytesIO()
    write(pyarrow.table({"v": values}), body)
    assert_too_large(client, Request("POST", ROWS, body=body.getvalue()), 4 * SMALL_BODY_BYTES)
    assert_no_trace(client)


@with_small_bodies
def test_defaults_that_expand_to_gigabytes_are_refused(client: Client) -> None:
    client.put_table("t", {"columns": [{"name": "v", "type": "string", "default": "a" * (MIB // 2)}]})
    assert_too_large(client, Request("POST", ROWS, body=b"{}\n" * 8192), 4 * SMALL_BODY_BYTES)
    assert_no_trace(client)


def columns(count: int) -> list[dict[str, str]]:
    return [{"name": f"c{number}", "type": "int8"} for number in range(count)]


def names(count: int) -> list[str]:
    return [column["name"] for column in columns(count)]


def one_column(kind: str, name: str = "c") -> dict[str, Any]:
    return {"columns": [{"name": name, "type": kind}]}


def struct_of(fields: int) -> str:
    return f"struct<{', '.join(f'{name} int8' for name in names(fields))}>"


# Maps each limit's name to its value, and to a function that builds a spec with any given amount of what is limited.
SPEC_LIMITS: dict[str, tuple[int, Callable[[int], dict[str, Any]]]] = {
    "columns": (2000, lambda size: {"columns": columns(size)}),
    "fields": (2000, lambda size: one_column(struct_of(size))),
    "name": (200, lambda size: one_column("int8", "c" * size)),
    "depth": (16, lambda size: one_column("list<" * size + "int8" + ">" * size)),
    "digits": (38, lambda size: one_column(f"decimal({size},0)")),
    "key": (32, lambda size: {"columns": columns(size), "primaryKey": names(size)}),
    "projections": (
        16,
        lambda size: {
            "columns": columns(size),
            "projections": [{"name": name, "clusterBy": [name]} for name in names(size)],
        },
    ),
}


def test_table_may_reach_each_limit_but_not_pass_it(client: Client) -> None:
    for name, (limit, spec_of) in SPEC_LIMITS.items():
        for size in (limit + 1, 10 * limit):
            error = refusal(partial(client.put_table, name, spec_of(size)))
            assert (error.code, str(limit) in error.message) == ("invalid_request", True), error
        client.put_table(name, spec_of(limit))


def test_load_creates_no_table_with_too_many_columns(client: Client, eddyline: Commands, tmp_path: Path) -> None:
    (tmp_path / "wide.json").write_text(json.dumps(dict.fromkeys(names(10_000), 1)))
    assert "2000 columns" in eddyline.fail("load", "--url", client.url, "--create", "wide", "wide.json").text
    assert refusal(partial(client.table, "wide")).code == "table_not_found"


def test_deep_json_is_refused_in_every_kind_of_body(client: Client) -> None:
    deep = "[" * 100_000 + "]" * 100_000
    for method, target, body in (
        ("PUT", "/v1/tables/u", f'{{"columns": [{{"name": "v", "type": "json", "default": {deep}}}]}}'),
        ("POST", "/v1/query", f'{{"sql": "SELECT $v", "params": {{"v": {deep}}}}}'),
        ("POST", ROWS, deep),
    ):
        error = refusal(partial(client.send, Request(method, target, body=body.encode())))
        assert error.code == "invalid_request"
        assert "recursion limit" in error.message or "100 deep" in error.message


def test_sql_may_be_long_but_not_intricate(client: Client) -> None:
    def run(sql: str) -> Any:
        return client.send(Request("POST", "/v1/query", body=sql.encode())).json()["rows"]

    assert run("SELECT 1 AS n --".ljust(MIB, "-")) == [{"n": 1}]
    assert_too_large(client, Request("POST", "/v1/query", body=b"SELECT 1 AS n --".ljust(MIB + 1, b"-")), MIB)
    for sql, cause in (
        ("SELECT 1" + " UNION ALL SELECT 1" * 5_000, "over 5000 operators"),
        ("SELECT 1 FROM t WHERE v = 'a'" + " OR v = 'a'" * 300, "over 256 operators"),
        ("SELECT * FROM (" * 1_000 + "SELECT 1" + ")" * 1_000, "recursion"),
    ):
        error = refusal(partial(run, sql))
        assert (error.code, cause in error.message) == ("invalid_query", True), error


def test_query_that_outgrows_the_memory_of_the_node_fails_alone(client: Client) -> None:
    wide = f"(SELECT repeat('a', 1000) || value AS text FROM {SERIES})"
    for sql in (f"SELECT array_agg(text) FROM {wide}", f"SELECT count(DISTINCT text), count(text) FROM {wide}"):
        error = refusal(partial(client.query, sql))
        assert (error.code, "max_memory_usage" in error.message) == ("query_limit_exceeded", True), error
    # This query needs half of the node's query memory, so it succeeds only if the failed queries released theirs.
    assert client.column("SELECT cardinality(array_agg(repeat('a', 1000) || value)) FROM range(16000)") == [16_000]


def test_query_that_runs_too_long_stops(node: Node, client: Client) -> None:
    endless_loop = "WITH RECURSIVE r AS (SELECT 1 AS n UNION ALL SELECT n FROM r) SELECT count(*) FROM r"
    for sql in (ENDLESS_WORK, endless_loop):
        error = refusal(partial(client.query, f"{sql} SETTINGS max_execution_time = 1"))
        assert (error.code, "over 1 s; raise max_execution_time" in error.message) == ("query_limit_exceeded", True)
        wait_until(lambda: busy_query_threads(node) == 0, "the work to stop")


def test_client_that_hangs_up_cancels_its_query(node: Node, client: Client, connect: Connect) -> None:
    connection = connect(query_request(ENDLESS_WORK))
    wait_until(lambda: states_of(client, ENDLESS_WORK) == ["running"], "the query to run")
    connection.close()
    wait_until(lambda: states_of(client, ENDLESS_WORK) == ["cancelled"], "the query to be cancelled")
    wait_until(lambda: busy_query_threads(node) == 0, "the work to stop")


def test_client_that_hangs_up_during_the_result_ends_its_query(client: Client, connect: Connect) -> None:
    with connect(query_request(ENDLESS_RESULT)) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
        assert states_of(client, ENDLESS_RESULT) == ["running"]
    wait_until(lambda: states_of(client, ENDLESS_RESULT) == ["cancelled"], "the query to be cancelled")


def test_appends_go_on_while_queries_hold_all_their_threads(node: Node, client: Client, connect: Connect) -> None:
    # The planner evaluates these constant calls, which takes many minutes and never yields the thread.
    calls = (f"levenshtein(repeat('a', 99000), repeat('b', {99_000 + call}))" for call in range(50))
    sql = f"SELECT {' + '.join(calls)}"
    queries = [connect(query_request(sql)) for _ in range(2 * WORKER_THREADS)]
    wait_until(lambda: busy_query_threads(node) >= WORKER_THREADS, "the queries to take the threads")

    client.put_stream("t", "s")
    for offset in range(20):
        client.append("t", "s", [{"v": "a"}], offset)
    assert client.status("t")["rows"] == 20
    assert busy_query_threads(node) >= WORKER_THREADS
    assert all(map(is_silent, queries))


def test_join_that_finds_no_pair_ends_at_its_time_limit(client: Client) -> None:
    # Comparing the left side with one full batch of the right would take many minutes.
    sql = "SELECT count(*) FROM range(3000000) a(x), range(9000000) b(y) WHERE x + y < 0"
    error = refusal(partial(client.query, f"{sql} SETTINGS max_execution_time = 3"))
    assert "max_execution_time" in error.message, error


def test_client_that_stops_reading_loses_its_query(client: Client, connect: Connect) -> None:
    # Retry with longer time limits, because on a busy machine the query may time out before its result begins.
    for seconds in (1, 5, 25):
        sql = f"{ENDLESS_RESULT} SETTINGS max_execution_time = {seconds}"
        reply = reply_on(connect(query_request(sql)))
        if reply.status == 200:
            break
    wait_until(lambda: states_of(client, sql) == ["failed"], "the query to run out of time")
    with reply, pytest.raises(IncompleteRead):
        reply.read()


# Each stalled result holds a few MiB. The node gets more memory, so that it runs out of query slots first.
@pytest.mark.parametrize("query_memory", ["1Gi"])
def test_query_beyond_the_last_slot_is_refused_and_appends_are_not(client: Client, connect: Connect) -> None:
    readers = [connect(query_request(ENDLESS_RESULT)) for _ in range(MAX_RUNNING_QUERIES)]
    assert {reader.recv(12) for reader in readers} == {b"HTTP/1.1 200"}

    error = refusal(partial(client.count, "t"))
    assert (error.status, error.code, "retry-after" in error.headers) == (429, "overloaded", True)
    client.append("t", None, [{"v": "a"}])
    readers[0].close()
    assert RetryingClient(lambda: [client.url]).count("t") == 1


def test_slow_senders_hold_up_nobody_and_half_a_body_is_not_stored(client: Client, connect: Connect) -> None:
    body = b"v\nslow\nslower\n"
    request = post_head(ROWS, f"Content-Length: {len(body)}") + body
    cuts = (0, 10, len(request) - len(b"slower\n"))
    senders = [(connect(request[:cut]), request[cut:]) for cut in cuts for _ in range(30)]
    client.append("t", None, [{"v": "quick"}])
    assert client.column("SELECT v FROM t") == ["quick"]

    finishing, rest = senders.pop()
    for connection, _ in senders:
        assert is_silent(connection)
        connection.close()
    finishing.sendall(rest)
    with reply_on(finishing) as reply:
        assert json.load(reply) == {"rows": 2}
    wait_until(lambda: client.metric("eddyline_append_memory_bytes") == 0, "the memory for appends to be free")
    assert client.column("SELECT v FROM t ORDER BY v") == ["quick", "slow", "slower"]


def test_stalled_connections_are_closed(client: Client, connect: Connect) -> None:
    """Covers every kind of stalled connection in one test, so that the timeout is waited for only once."""
    half_a_body = connect(post_head(ROWS, "Content-Length: 100") + b"v\nslow\n")
    unused, half_a_head, idle = connect(b""), connect(HEALTH[:10]), connect(HEALTH)
    with reply_on(idle) as reply:
        assert reply.read() == b"ok\n"
    sql = f"{ENDLESS_RESULT} SETTINGS max_execution_time = 3600"
    assert connect(query_request(sql)).recv(12) == b"HTTP/1.1 200"
    assert all(map(is_silent, (half_a_body, unused, half_a_head, idle)))

    patience = STALL_SECONDS + TIMEOUT_SECONDS
    wait_until(lambda: states_of(client, sql) == ["cancelled"], "the unread reply to be given up", patience)
    assert [connection.recv(1) for connection in (unused, half_a_head, idle)] == [b""] * 3
    with reply_on(half_a_body) as reply:
        assert json.load(reply)["error"]["code"] == "unavailable"
    assert_no_trace(client)


def test_connection_beyond_the_last_waits_until_one_closes(node: Node, connect: Connect) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    assert most_files > MAX_CONNECTIONS + 1000, "raise the hard limit on open files"
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    resource.prlimit(node.pid, resource.RLIMIT_NOFILE, (most_files, most_files))

    def assert_answered(connection: socket.socket) -> None:
        with reply_on(connection) as reply:
            assert reply.read() == b"ok\n"

    # Wait for a reply on every 100th connection, so that the listen backlog never overflows. The node accepts in order,
    # so a reply shows that it has accepted all earlier connections.
    for _ in range(MAX_CONNECTIONS // 100):
        for _ in range(99):
            connect(b"")
        assert_answered(last := connect(HEALTH))

    waiting = connect(HEALTH)
    for _ in range(100):
        last.sendall(HEALTH)
        assert_answered(last)
    assert is_silent(waiting)
    last.close()
    assert_answered(waiting)


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT max(repeat('a', 200000 + value)) FROM range(8192)",
        "SELECT length(rpad('a', 2000000000, 'b'))",
    ],
)
def test_expression_that_outgrows_memory_fails_alone(binary: Path, tmp_path: Path, sql: str) -> None:
    with capped_node(binary, tmp_path, HEADROOM_BYTES, "--query-memory", "64Mi") as node:
        assert refusal(partial(Client(node.url).query, sql)).status == 400


def test_function_call_that_would_outlast_any_time_limit_is_refused(binary: Path, tmp_path: Path) -> None:
    sql = "SELECT levenshtein(repeat('a', 2000000), repeat('b', 2000000)) SETTINGS max_execution_time = 1"
    with Node(binary, tmp_path) as node:
        assert refusal(partial(Client(node.url, timeout=10).query, sql)).status == 400


def test_usual_limit_on_open_files_does_not_bound_connections(binary: Path, tmp_path: Path) -> None:
    launcher = tmp_path / "launcher"
    launcher.write_text(f'#!/bin/sh\nulimit -Sn 1024\nexec "{binary}" "$@"\n')
    launcher.chmod(0o755)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with Node(launcher, tmp_path) as node, ExitStack() as idle:
        client = Client(node.url, timeout=10)
        client.put_table("t", SPEC)
        for _ in range(1_100):
            idle.enter_context(socket.create_connection(("127.0.0.1", urlsplit(node.url).port), TIMEOUT_SECONDS))
        client.append("t", None, [{"v": "a"}])


def test_bodies_that_are_only_announced_hold_up_no_append(binary: Path, tmp_path: Path) -> None:
    head = post_head(ROWS, "Expect: 100-continue", f"Content-Length: {MAX_BODY_BYTES - 4096}")
    with Node(binary, tmp_path) as node, ExitStack() as stalled:
        Client(node.url).put_table("t", SPEC)
        for _ in range(8):
            address = ("127.0.0.1", urlsplit(node.url).port)
            connection = stalled.enter_context(socket.create_connection(address, TIMEOUT_SECONDS))
            connection.sendall(head)
            assert connection.recv(12) == b"HTTP/1.1 100"
        Client(node.url).append("t", None, [{"v": "a"}])

"""What the port for PostgreSQL's clients does of its own: transactions, rights, limits, and bad messages."""

import random
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import psycopg
import pytest

from harness import messages
from harness.client import Client
from harness.credentials import issue_certificate, token_of, write_tokens
from harness.messages import SYNC, bind, execute, message, parse, query
from harness.node import Node, StartError
from harness.sql_clients import PG_LISTEN, Connection, connect, failure, rows, url_of
from harness.waiting import wait_until

FOREVER = "SELECT sum(n) FROM generate_series(1, 1000000000000) n"
GRANTS = {
    "admin": {"rights": "admin"},
    "reader": {"rights": "read", "tables": ["open", "of_open", "of_secret"]},
    "shipper": {"rights": "append", "tables": ["open"]},
}


def running(node: Node) -> list[str]:
    return Client(node.url).column("SELECT sql FROM system.queries WHERE state = 'running' AND sql NOT LIKE '%system%'")


def peak_memory(node: Node) -> int:
    with open(f"/proc/{node.pid}/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))


def test_a_rollback_fails_only_after_a_write_and_says_that_it_stays(ours: Connection) -> None:
    ours.execute("CREATE TABLE t (n int)")
    ours.execute("BEGIN; SET TimeZone = 'Asia/Tokyo'; SELECT 1; ROLLBACK")
    assert rows(ours, "SHOW TimeZone") == [("UTC",)]
    for undo in ("ROLLBACK", "ROLLBACK TO SAVEPOINT s"):
        ours.execute("BEGIN; SAVEPOINT s; INSERT INTO t VALUES (1)")
        assert "nothing was rolled back" in str(failure(ours, undo))
        ours.execute("COMMIT")
    assert "1 earlier write stays" in str(failure(ours, "INSERT INTO t VALUES (1); SELECT 1 / 0"))
    assert rows(ours, "SELECT count(*) FROM t") == [(3,)]
    assert "READ COMMITTED" in str(failure(ours, "BEGIN ISOLATION LEVEL SERIALIZABLE"))


def test_set_changes_a_setting_for_one_session(sql_node: Node, ours: Connection) -> None:
    ours.execute("CREATE TABLE t AS SELECT 1 AS n, 'wide' AS words")
    explain = "EXPLAIN SELECT * FROM t ORDER BY n LIMIT 1"
    ours.execute("SET query_plan_optimize_lazy_materialization = off")
    assert rows(ours, "SHOW query_plan_optimize_lazy_materialization") == [("off",)]
    assert "Lazily read" not in str(rows(ours, explain))
    with connect(url_of(sql_node)) as other:
        assert "Lazily read" in str(rows(other, explain))
    ours.execute("RESET ALL")
    assert "Lazily read" in str(rows(ours, explain))


@pytest.mark.parametrize("zone", ["America/New_York", "Asia/Kathmandu", "+02", "UTC"])
def test_the_zone_of_a_session_works_as_in_postgresql(ours: Connection, theirs: Connection, zone: str) -> None:
    expressions = [
        "at", "at::date", "at::timestamp", "at::time", "date_trunc('day', at)", "extract(hour FROM at)::int",
        "at + interval '1 day'", "at - interval '1 month'", "to_char(at, 'YYYY-MM-DD HH24:MI')",
        "at > '2026-03-08 02:00'",
        "at > date '2026-03-08'", "at::date::timestamptz", "age(at, '2026-01-31 23:00')", "to_jsonb(at)", "ARRAY[at]",
        "make_timestamptz(2026, 3, 8, 2, 30, 0)", "'at ' || at", "to_timestamp('2026-03-08 01', 'YYYY-MM-DD HH24')",
    ]  # fmt: skip
    for connection in (ours, theirs):
        connection.execute(f"SET TIME ZONE '{zone}'; CREATE TABLE t (at timestamptz)")
        connection.execute("INSERT INTO t VALUES ('2026-03-07 12:00'), ('2026-03-08 03:30Z'), ('2026-11-01 01:30')")
    for expression in expressions:
        sql = f"SELECT ({expression})::text, {expression} FROM t ORDER BY t.at"
        assert rows(ours, sql) == rows(theirs, sql), expression


def test_a_cancel_request_ends_the_query_and_leaves_the_session(
    sql_node: Node, ours: Connection, background: ThreadPoolExecutor
) -> None:
    error = background.submit(failure, ours, FOREVER)
    wait_until(lambda: running(sql_node), "the query to run")
    with messages.open_socket(sql_node.postgres_address) as stranger:
        stranger.sendall(struct.pack("!iiii", 16, 80_877_102, ours.info.backend_pid, 0))
        assert stranger.recv(1) == b""
    assert running(sql_node) == [FOREVER]
    ours.cancel_safe()
    assert error.result(60).sqlstate == "57014"
    assert rows(ours, "SELECT state FROM system.queries WHERE sql = %s", FOREVER) == [("cancelled",)]


def test_a_result_waits_for_its_reader_and_ends_with_the_connection(sql_node: Node) -> None:
    with messages.session(sql_node.postgres_address) as session:
        before = peak_memory(sql_node)
        session.send(query("SELECT repeat('x', 100), n FROM generate_series(1, 1000000000000) n"))
        assert [session.receive()[0] for _ in range(100_000)][:2] == [b"T", b"D"]
        for _ in range(200):
            assert running(sql_node)
        assert peak_memory(sql_node) - before < 200 << 20
    wait_until(lambda: not running(sql_node), "the query to end")


def test_a_portal_gives_its_rows_in_parts(sql_node: Node) -> None:
    with messages.session(sql_node.postgres_address) as session:
        session.send(parse("SELECT * FROM generate_series(1, 5)") + bind() + execute(2) * 3 + SYNC)
        assert b"".join(tag for tag, _ in session.until_ready()) == b"12DDsDDsDC"


@pytest.mark.parametrize("good_rows", [3, 300_000])
def test_a_copy_stores_all_its_rows_or_none(sql_node: Node, ours: Connection, good_rows: int) -> None:
    ours.execute("CREATE TABLE t (n int, words text)")
    data = "".join(f"{n}\tsome words of row {n}\n" for n in range(good_rows))
    for ending, complaint in [("x\ty\n", f"line {good_rows + 1} "), ("1\n", "words"), (None, "gave up")]:
        with pytest.raises((psycopg.Error, RuntimeError), match=complaint):  # noqa: SIM117
            with ours.cursor().copy("COPY t FROM STDIN") as copy:
                copy.write(data)
                if ending is None:
                    raise RuntimeError("gave up")
                copy.write(ending)
    assert rows(ours, "SELECT count(*) FROM t") == [(0,)]
    cursor = ours.cursor()
    with cursor.copy("COPY t FROM STDIN") as copy:
        copy.write(data)
    assert (cursor.rowcount, Client(sql_node.url).count("t")) == (good_rows, good_rows)
    wait_until(lambda: not Client(sql_node.url).streams("t"), "the statements' streams to go")


def test_the_port_has_the_tokens_rights_and_certificate_of_the_node(binary: Path, tmp_path: Path) -> None:
    tokens, certificate = tmp_path / "tokens.yaml", issue_certificate(tmp_path / "tls")
    write_tokens(tokens, GRANTS)
    flags = ["--tokens", str(tokens), "--tls-cert", str(certificate.chain), "--tls-key", str(certificate.key)]
    with Node(binary, tmp_path / "node", *flags, *PG_LISTEN) as node, ExitStack() as stack:
        secure = {"sslmode": "verify-full", "sslrootcert": str(certificate.authority)}
        admin, reader, shipper = (stack.enter_context(connect(url_of(node, token_of(it)), **secure)) for it in GRANTS)
        with pytest.raises(psycopg.OperationalError, match="tokens"):
            connect(url_of(node, "wrong"), **secure)
        with pytest.raises(psycopg.OperationalError, match="only TLS"):
            connect(url_of(node, token_of("admin")), sslmode="disable")

        for name in ("open", "secret"):
            admin.execute(f"CREATE TABLE {name} ({name}_column int); CREATE VIEW of_{name} AS SELECT 1 FROM {name}")
        shipper.execute("INSERT INTO open VALUES (1)")
        assert rows(reader, "SELECT * FROM of_open") == [(1,)]
        for sql in ("SELECT * FROM open", "INSERT INTO open SELECT * FROM open", "DELETE FROM open", "TRUNCATE open"):
            assert failure(shipper, sql).sqlstate == "42501", sql
        for sql in (
            "SELECT * FROM secret",
            "SELECT * FROM of_secret",
            "SHOW CREATE TABLE secret",
            "COPY secret TO STDOUT",
            "INSERT INTO open VALUES (1)",
            "CREATE VIEW of_open AS SELECT 1",
            "ALTER TABLE open ADD n int",
            "DROP TABLE open",
        ):
            assert failure(reader, sql).sqlstate == "42501", sql
        for table in (
            "information_schema.tables",
            "information_schema.columns",
            "pg_class",
            "pg_attribute",
            "system.columns",
        ):
            seen = str(rows(reader, f"SELECT * FROM {table}"))
            assert "open" in seen and "'secret" not in seen, table

        write_tokens(tokens, {"admin": GRANTS["admin"]})

        def is_revoked() -> bool:
            with suppress(psycopg.errors.InvalidPassword):
                return not rows(reader, "SELECT 1")
            return True

        wait_until(is_revoked, "the open session to lose its token")


def test_the_port_stays_on_loopback_without_tokens(binary: Path, tmp_path: Path) -> None:
    with pytest.raises(StartError, match="--tokens"):
        Node(binary, tmp_path, "--pg-listen", "0.0.0.0:0").start()


def test_statements_count_like_those_over_http(sql_node: Node, ours: Connection) -> None:
    api = Client(sql_node.url)
    before = api.metric("eddyline_requests_total", operation="query")
    rows(ours, "SELECT 41 + %s", 1)
    assert api.metric("eddyline_requests_total", operation="query") == before + 1
    assert api.metric("eddyline_postgres_sessions") == 1
    assert ("SELECT 41 + $1", "finished") in api.query("SELECT sql, state FROM system.queries")
    assert "size" in str(failure(ours, f"SELECT '{'x' * (2 << 20)}'"))
    assert rows(ours, "SELECT length(%s)", "x" * (2 << 20)) == [(2 << 20,)]


def test_a_full_node_refuses_a_session_at_once(binary: Path, tmp_path: Path) -> None:
    with Node(binary, tmp_path, "--memory", "256Mi", *PG_LISTEN) as node, ExitStack() as stack:
        for _ in range(64):
            stack.enter_context(connect(url_of(node)))
        with pytest.raises(psycopg.OperationalError, match="as many sessions"):
            connect(url_of(node))


def test_shutdown_does_not_wait_for_an_idle_session(sql_node: Node, ours: Connection) -> None:
    sql_node.terminate(15)
    assert isinstance(failure(ours, "SELECT 1"), psycopg.OperationalError)


ARRAY = struct.pack("!5i", 1, 1, 20, 2, 1) + struct.pack("!iqi", 8, 5, -1)
NUMERIC = struct.pack("!hhHh2h", 2, 0, 0, 4, 12, 3400)
BINARY_ROWS = b"PGCOPY\n\xff\r\n\0" + struct.pack("!iihiqi", 0, 0, 2, 8, 1, len(ARRAY)) + ARRAY + b"\xff\xff"
TYPED = [(1016, ARRAY), (1700, NUMERIC), (1184, bytes(8)), (1186, bytes(16)), (3802, b'\1{"a": 1}'), (1082, bytes(4))]
CONVERSATIONS = [
    [query("SELECT 1; SET TimeZone = 'Asia/Tokyo'; SHOW ALL")],
    [
        parse("SELECT $1, $2, $3, $4, $5, $6", [oid for oid, _ in TYPED]),
        bind([it for _, it in TYPED], True),
        execute(),
        SYNC,
    ],
    [parse("SELECT $1 + n FROM t"), message(b"D", b"S\0"), bind([b"1"]), execute(1), message(b"C", b"P\0"), SYNC],
    [query("COPY t FROM STDIN (FORMAT binary)"), message(b"d", BINARY_ROWS), message(b"c")],
    [query("COPY t FROM STDIN CSV"), message(b"d", b'1,"{1,2}"\n'), message(b"f", b"no\0")],
]
EXTREMES = [b"\x7f\xff\xff\xff", b"\x80\0\0\0", b"\xff\xff\xff\xff", b"\x7f\xff", b"\xff\xff", b"\0", b"\x40\0\0\0"]


def edited(choose: random.Random, original: bytes) -> bytes:
    """Most edits leave the length alone, so that they get past the framing."""
    data = bytearray(original)
    for _ in range(choose.randint(1, 3)):
        at, new = choose.randrange(len(data) + 1), choose.choice([*EXTREMES, choose.randbytes(1), choose.randbytes(4)])
        data[at : at + (len(new) if choose.random() < 0.8 else choose.randrange(8))] = new
    return bytes(data)


def test_seeded_edits_of_messages_cause_no_panic_and_no_large_allocation(sql_node: Node, ours: Connection) -> None:
    ours.execute("CREATE TABLE t (n bigint, numbers bigint[])")
    before, refusals = peak_memory(sql_node), 0
    for seed in range(4_000):
        choose = random.Random(seed)
        parts = [messages.STARTUP, *choose.choice(CONVERSATIONS)]
        at = choose.randrange(len(parts))
        parts[at] = edited(choose, parts[at])
        with messages.open_socket(sql_node.postgres_address) as stream, suppress(ConnectionError):
            stream.sendall(b"".join(parts) + SYNC + message(b"X"))
            reply = b""
            # The server may rightly wait for the rest of a message that has become longer.
            stream.settimeout(0.05)
            with suppress(TimeoutError):
                while piece := stream.recv(1 << 16):
                    reply += piece
            with suppress(OSError):
                stream.shutdown(socket.SHUT_WR)
            assert b"CXX000\0" not in reply, (seed, reply)
            refusals += b"SERROR\0" in reply or b"SFATAL\0" in reply
    assert refusals > 1_000
    assert peak_memory(sql_node) - before < 200 << 20
    assert rows(ours, "SELECT 1") == [(1,)]

"""The types `uuid` and `time`. Where PostgreSQL has an answer, that is the right one."""

import re
from collections.abc import Iterator
from datetime import time
from pathlib import Path
from typing import Any
from uuid import NAMESPACE_OID, UUID, uuid5

import pyarrow as pa
import pyarrow.parquet
import pytest

from harness.client import Client, refusal
from harness.cluster import PATIENT, STILL, command_line
from harness.commands import Commands
from harness.distributed import append_arrow
from harness.exchange import Request
from harness.node import Node
from harness.postgres import Postgres
from harness.sql_clients import PG_LISTEN, Connection, connect, failure, rows, url_of

LOW, MIDDLE, HIGH = (f"{digit}f8fad5b-d9cb-469f-a165-70867728950e" for digit in "0af")
SPELLINGS = [MIDDLE, MIDDLE.upper(), MIDDLE.replace("-", ""), f"{{{MIDDLE}}}"]
COLUMNS = "(k bigint, u uuid, t time, us uuid[], ts time[], s text)"
ROWS = [
    (1, UUID(HIGH), time.min, [UUID(LOW), None, UUID(HIGH)], [time(1, 2, 3), None], HIGH.upper()),
    (2, UUID(MIDDLE), time(13, 45, 0, 500_000), [], [], LOW),
    (3, None, None, None, None, None),
    (4, UUID(LOW), time.max, [UUID(MIDDLE)], [time.max], LOW),
    (5, UUID(MIDDLE), time(9), [UUID(MIDDLE)], [time(9)], MIDDLE),
]
QUERIES = [
    "SELECT * FROM known ORDER BY k",
    "SELECT u, k FROM known ORDER BY u DESC NULLS LAST, k LIMIT 3",
    "SELECT t FROM known ORDER BY t LIMIT 2",
    "SELECT u, count(*), min(t), max(t) FROM known GROUP BY u ORDER BY u",
    "SELECT count(DISTINCT u), count(DISTINCT t) FROM known",
    *(f"SELECT k FROM known WHERE u = '{spelling}' ORDER BY k" for spelling in SPELLINGS),
    f"SELECT k FROM known WHERE '{MIDDLE.upper()}' <> u ORDER BY k",
    f"SELECT k FROM known WHERE u < '{MIDDLE.upper()}'",
    f"SELECT k FROM known WHERE u IN ('{LOW.upper()}', '{HIGH.upper()}') ORDER BY k",
    f"SELECT k FROM known WHERE u BETWEEN '{MIDDLE.upper()}' AND '{HIGH.upper()}' ORDER BY k",
    f"SELECT k FROM known WHERE u IS DISTINCT FROM '{MIDDLE.upper()}' ORDER BY k",
    f"SELECT k FROM known WHERE u = ANY('{{{LOW.upper()},{HIGH}}}') ORDER BY k",
    f"SELECT k FROM known WHERE '{MIDDLE.upper()}' = ANY(us) ORDER BY k",
    "SELECT k FROM known WHERE u = s::uuid ORDER BY k",
    "SELECT k FROM known WHERE u IN (SELECT s::uuid FROM known) ORDER BY k",
    "SELECT a.k, b.u FROM known a JOIN known b ON a.u = b.u AND a.k < b.k",
    "SELECT CASE WHEN k < 0 THEN gen_random_uuid() END, gen_random_uuid() = u FROM known ORDER BY k",
    "SELECT u::text, s::uuid, us::text[], t::text, length(u::text) FROM known ORDER BY k",
    f"SELECT '{MIDDLE.upper()}'::uuid, UUID '{LOW}', NULL::uuid, ARRAY['{HIGH.upper()}']::uuid[]",
    f"SELECT coalesce(u, '{LOW.upper()}'), nullif(u, '{MIDDLE.upper()}') FROM known ORDER BY k",
    f"SELECT CASE WHEN k < 3 THEN u ELSE '{LOW.upper()}' END FROM known ORDER BY k",
    "SELECT u FROM known UNION SELECT s::uuid FROM known ORDER BY 1",
    "SELECT us[1], ts[1], cardinality(us)::int, ARRAY[u] FROM known ORDER BY k",
    "SELECT unnest(us) FROM known WHERE k = 1",
    "SELECT array_agg(u ORDER BY k), array_agg(t ORDER BY k) FROM known",
    "SELECT lag(u) OVER (ORDER BY k) FROM known ORDER BY k",
    "SELECT k FROM known WHERE t = '13:45:00.5'",
    "SELECT k FROM known WHERE t > '9:00' ORDER BY k",
    "SELECT k FROM known WHERE t BETWEEN TIME '00:00' AND '13:45' ORDER BY k",
    "SELECT k FROM known WHERE t IN ('09:00', '23:59:59.999999') ORDER BY k",
    "SELECT t + INTERVAL '11 hours', t - TIME '01:00' FROM known ORDER BY k",
    "SELECT extract(hour FROM t)::int FROM known ORDER BY k",
    "SELECT '1:02:03.25'::time, TIMESTAMP '2026-03-01 12:30'::time",
    "SELECT data_type::text FROM information_schema.columns WHERE table_name = 'known' ORDER BY ordinal_position",
]


@pytest.fixture(scope="module")
def node(binary: Path, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Node]:
    flags = ("--role", "stream-server", *PG_LISTEN, *command_line(STILL | PATIENT))
    with Node(binary, tmp_path_factory.mktemp("types"), *flags) as started:
        yield started
        assert "panicked" not in started.log()


@pytest.fixture
def client(node: Node) -> Client:
    return Client(node.url)


@pytest.fixture(scope="module")
def both(node: Node, postgres: Postgres) -> Iterator[tuple[Connection, Connection]]:
    """Connections to Eddyline and to PostgreSQL, with `ROWS` in the table `known`. Ours are in a file and a log."""
    with connect(url_of(node)) as ours, connect(postgres.create_database().url) as theirs:
        for connection in (ours, theirs):
            connection.execute(f"CREATE TABLE known {COLUMNS}".encode())
            for row in ROWS:
                connection.execute("INSERT INTO known VALUES (%s, %s, %s, %s, %s, %s)", row)
                if row[0] == 3:
                    connection.execute("DELETE FROM known WHERE false")
        yield ours, theirs


def answer(connection: Connection, sql: str, *parameters: object, binary: bool = False) -> tuple[list[int], list[Any]]:
    """The types of the columns, and the rows."""
    cursor = connection.execute(sql.encode(), parameters or None, binary=binary)
    return [column.type_code for column in cursor.description or []], cursor.fetchall()


def create(client: Client, table: str, kind: str, **options: str) -> None:
    client.put_table(table, {"columns": [{"name": "k", "type": "int64"}, {"name": "v", "type": kind, **options}]})


def stored(client: Client, table: str, values: list[Any]) -> list[Any]:
    client.append(table, None, [{"k": k, "v": value} for k, value in enumerate(values)])
    return client.column(f"SELECT v FROM {table} ORDER BY k")


def assert_all_are_refused(client: Client, table: str, values: list[Any]) -> None:
    error = refusal(lambda: stored(client, table, values))
    faults = [(values[fault["row"]], fault["column"]) for fault in error.details["rowErrors"]]
    assert faults == [(value, "v") for value in values]


def test_uuid_is_taken_in_each_usual_spelling(client: Client) -> None:
    create(client, "uuids", "uuid")
    assert_all_are_refused(client, "uuids", ["word", MIDDLE[:-1], MIDDLE + "0", MIDDLE.replace("a", "g"), 5, [MIDDLE]])
    assert stored(client, "uuids", [*SPELLINGS, f"urn:uuid:{MIDDLE}", "", None]) == [MIDDLE] * 5 + [None] * 2

    create(client, "nested", "struct<ids list<uuid>, at time>")
    assert_all_are_refused(client, "nested", [{"ids": ["word"]}, {"at": "25:00"}])
    assert stored(client, "nested", [{"ids": SPELLINGS, "at": "9:30"}]) == [{"ids": [MIDDLE] * 4, "at": "09:30:00"}]


def test_time_is_taken_as_written_or_in_the_columns_unit(client: Client) -> None:
    create(client, "times", "time")
    assert_all_are_refused(client, "times", ["24:00:00", "12:60", "noon", "12:00+01:00", "2026-03-01 12:00", 5, True])
    written = {"00:00": time.min, "9:30 pm": time(21, 30), "13:45:00.5": ROWS[1][2], "23:59:59.9999999": time.max}
    assert list(map(time.fromisoformat, stored(client, "times", list(written)))) == list(written.values())

    create(client, "millis", "time", epochUnit="ms")
    assert_all_are_refused(client, "millis", [-1, 86_400_000])
    expected = [time.min, time(23, 59, 59, 999_000), time(1)]
    assert list(map(time.fromisoformat, stored(client, "millis", [0, 86_399_999, "01:00"]))) == expected


def test_spellings_of_one_key_are_one_row(client: Client) -> None:
    columns = [{"name": "u", "type": "uuid"}, {"name": "t", "type": "time"}, {"name": "n", "type": "time"}]
    client.put_table("keyed", {"columns": columns, "primaryKey": ["u", "t"], "versionColumn": "n"})
    client.append("keyed", None, [{"u": MIDDLE, "t": t, "n": "01:00"} for t in ("09:00", "10:00", "11:00")])
    client.optimize("keyed")
    csv = "u,t,n,_change_type\n{1},9:00 am,03:00,patch\n{2},09:00:00.000,02:00,\n{3},10:00,02:00,delete\n"
    client.send(Request("POST", "/v1/tables/keyed/rows", {"content-type": "text/csv"}, csv.format(*SPELLINGS).encode()))

    for rewrite in (lambda: None, lambda: client.optimize("keyed")):
        rewrite()
        found = client.query(f"SELECT * FROM keyed WHERE u = '{MIDDLE.upper()}' ORDER BY t")
        assert found == [(MIDDLE, "09:00:00", "03:00:00"), (MIDDLE, "11:00:00", "01:00:00")]
    client.verify("keyed")


def test_bloom_index_finds_a_value_and_skips_the_rest(client: Client) -> None:
    columns = [{"name": "k", "type": "int64"}, {"name": "u", "type": "uuid"}, {"name": "t", "type": "time"}]
    indexes = [{"column": name, "type": "bloom"} for name in "ut"]
    client.put_table("indexed", {"columns": columns, "clusterBy": ["k"], "indexes": indexes})
    keys = range(20_000)
    uuids = [str(uuid5(NAMESPACE_OID, str(k))) for k in keys]
    times = pa.array([k * 7_919 % 86_399 * 10**6 for k in keys], pa.time64("us"))
    append_arrow(client, "indexed", pa.table({"k": keys, "u": uuids, "t": times}))
    client.optimize("indexed")

    for condition in (f"u = '{uuids[12_345].upper()}'", f"t = '{times[12_345]}'"):
        plan = "\n".join(client.column(f"EXPLAIN ANALYZE SELECT k FROM indexed WHERE {condition}"))
        assert re.search(r"bloom [1-9]", plan), plan
        assert client.column(f"SELECT k FROM indexed WHERE {condition}") == [12_345]


@pytest.mark.parametrize("form", ["arrow", "parquet"])
def test_load_infers_both_types(client: Client, eddyline: Commands, form: str) -> None:
    uuids = pa.array([UUID(MIDDLE).bytes, None], pa.uuid())
    times = {name: pa.array([time(1, 2, 3), None], kind) for name, kind in (("ms", "time32[ms]"), ("ns", "time64[ns]"))}
    table, path = pa.table({"u": uuids, **times}), eddyline.directory / "rows"
    if form == "parquet":
        pyarrow.parquet.write_table(table, path)
    else:
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table)

    eddyline.succeed("load", "--url", client.url, "--create", f"from_{form}", path)

    assert [column["type"] for column in client.table(f"from_{form}")["spec"]["columns"]] == ["uuid", "time", "time"]
    assert client.query(f"SELECT * FROM from_{form} ORDER BY u") == [(MIDDLE, "01:02:03", "01:02:03"), (None,) * 3]


@pytest.mark.parametrize("sql", QUERIES)
def test_query_has_postgresqls_answer(both: tuple[Connection, Connection], sql: str) -> None:
    ours, theirs = both
    assert answer(ours, sql) == answer(ours, sql, binary=True) == answer(theirs, sql)


@pytest.mark.parametrize("placeholder", ["%t", "%b"], ids=["text", "binary"])
def test_parameters_have_postgresqls_answer(both: tuple[Connection, Connection], placeholder: str) -> None:
    ours, theirs = both
    for sql, value in (
        ("SELECT ?", UUID(MIDDLE)),
        ("SELECT ?", time.max),
        ("SELECT k FROM known WHERE u = ? ORDER BY k", UUID(MIDDLE)),
        ("SELECT k FROM known WHERE u = ?::uuid ORDER BY k", MIDDLE.upper()),
        ("SELECT k FROM known WHERE u = ANY(?) ORDER BY k", [UUID(LOW), UUID(HIGH)]),
        ("SELECT k FROM known WHERE t >= ? ORDER BY k", time(13, 45, 0, 500_000)),
        ("SELECT k FROM known WHERE t = ANY(?) ORDER BY k", [time.min, time(9)]),
    ):
        sql = sql.replace("?", placeholder)
        assert answer(ours, sql, value) == answer(theirs, sql, value), sql


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT 'word'::uuid",
        "SELECT (s || 'x')::uuid FROM known",
        "SELECT ARRAY['word']::uuid[]",
        "SELECT k FROM known WHERE u = 'word'",
        "SELECT k FROM known WHERE t = '25:00'",
        "INSERT INTO known (u) VALUES ('word')",
        "INSERT INTO known (us) VALUES ('{word}')",
        "INSERT INTO known (t) VALUES ('12:61')",
        "UPDATE known SET u = 'word'",
    ],
)
def test_bad_value_is_an_error_of_the_data(both: tuple[Connection, Connection], sql: str) -> None:
    assert [str(failure(connection, sql).sqlstate)[:2] for connection in both] == ["22", "22"]


def test_statements_store_what_postgresql_stores(both: tuple[Connection, Connection], client: Client) -> None:
    for connection in both:
        for sql in (
            f"CREATE TABLE filled (k bigint, u uuid DEFAULT '{LOW.upper()}', t time(6) DEFAULT '08:00', us uuid[])",
            f"INSERT INTO filled VALUES (10, '{MIDDLE.upper()}', '1:02:03', '{{{HIGH.upper()},NULL}}')",
            "INSERT INTO filled (k) VALUES (11)",
            "INSERT INTO filled SELECT k, s::uuid, t, us FROM known",
            f"UPDATE filled SET u = '{{{HIGH.upper()}}}', t = t + INTERVAL '1 second' WHERE u = '{MIDDLE.upper()}'",
            "DELETE FROM filled WHERE t > '23:00'",
            "CREATE TABLE derived AS SELECT k, u, t, us, ts, s::uuid AS parsed, u::text AS spelled FROM known",
            "CREATE VIEW viewed AS SELECT k, u, t, us FROM known",
        ):
            connection.execute(sql.encode())

    ours, theirs = both
    for table in ("filled", "derived", "viewed"):
        assert answer(ours, f"SELECT * FROM {table} ORDER BY k") == answer(theirs, f"SELECT * FROM {table} ORDER BY k")
    types = [column["type"] for column in client.table("derived")["spec"]["columns"]]
    assert types == ["int64", "uuid", "time", "list<uuid>", "list<time>", "uuid", "string"]
    assert "time zone" in str(failure(ours, "CREATE TABLE zoned (t time with time zone)"))


@pytest.mark.parametrize("form", ["text", "csv", "binary"])
def test_copy_reads_and_writes_postgresqls_bytes(both: tuple[Connection, Connection], form: str) -> None:
    def copied_out(connection: Connection) -> bytes:
        with connection.cursor().copy(
            f"COPY (SELECT * FROM known ORDER BY k) TO STDOUT (FORMAT {form})".encode()
        ) as it:
            return b"".join(it)

    ours, theirs = both
    assert copied_out(ours) == copied_out(theirs)

    ours.execute(f"CREATE TABLE copied_{form} {COLUMNS}".encode())
    with ours.cursor().copy(f"COPY copied_{form} FROM STDIN (FORMAT {form})".encode()) as copy:
        copy.write(copied_out(theirs))
    assert rows(ours, f"SELECT * FROM copied_{form} ORDER BY k") == ROWS

"""Debezium's change events, written by hand so that each encoding and each fault occurs."""

import base64
import json
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, date, datetime, time
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any
from uuid import UUID

import pytest

from harness.client import Client, refusal
from harness.cluster import PATIENT, STILL, command_line
from harness.commands import Commands
from harness.credentials import token_of, write_tokens
from harness.exchange import Request
from harness.node import Node
from harness.sql_clients import PG_LISTEN, connect, rows, url_of

Json = dict[str, Any]
UNAVAILABLE = "__debezium_unavailable_value"
AN_ID = "0f8fad5b-d9cb-469f-a165-70867728950e"
NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)
NOON_SECONDS = 1_772_366_400
TEXTS = {"a": "string", "b": "string"}


@pytest.fixture(scope="module")
def node(binary: Path, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Node]:
    directory = tmp_path_factory.mktemp("events")
    write_tokens(directory / "tokens.yaml", {rights: {"rights": rights} for rights in ("admin", "write", "append")})
    flags = STILL | PATIENT | {"--role": "stream-server", "--tokens": str(directory / "tokens.yaml")}
    with Node(binary, directory, *PG_LISTEN, *command_line(flags)) as started:
        yield started
        assert "panicked" not in started.log()


@pytest.fixture
def client(node: Node) -> Iterator[Client]:
    client = Client(node.url, token_of("admin"))
    yield client
    for table in client.column("SELECT name FROM system.tables"):
        client.call("DELETE", f"/v1/tables/{table}?purge=true")


def mirror(columns: Json = TEXTS, versioned: bool = True, **options: str) -> Json:
    """A spec. Each of `columns` is a type, or a column without its name. `options` go under `input`."""
    columns = {"id": "int64", **columns} | ({"lsn": "int64"} if versioned else {})
    return {
        "columns": [{"name": name, **({"type": it} if isinstance(it, str) else it)} for name, it in columns.items()],
        "primaryKey": ["id"],
        "input": {"envelope": "debezium", **options},
    } | ({"versionColumn": "lsn"} if versioned else {})


def event(op: str, lsn: int | None, **row: object) -> Json:
    source = {"connector": "postgresql", "table": "t", "lsn": lsn, "snapshot": "true" if op == "r" else "false"}
    sides = {"before": None, "after": None} | {"before" if op == "d" else "after": row or None}
    return {**sides, "source": source, "op": op, "ts_ms": 1_000 * NOON_SECONDS, "transaction": None}


def with_schema(payload: Json, **fields: Json) -> Json:
    row = {"type": "struct", "fields": [{"field": name, "optional": True, **it} for name, it in fields.items()]}
    envelope = {"type": "struct", "fields": [row | {"field": "before"}, row | {"field": "after"}]}
    return {"schema": envelope, "payload": payload}


def send(client: Client, *events: Any, stream: str | None = None) -> Any:
    return client.append("t", stream, events).json()


def content(client: Client) -> list[tuple[Any, ...]]:
    return client.query("SELECT id, a, b FROM t ORDER BY id")


def ids(client: Client) -> list[int]:
    return client.column("SELECT id FROM t ORDER BY id")


def typed_rows(node: Node, columns: Json) -> list[Json]:
    with connect(url_of(node, token_of("admin"))) as connection:
        found = rows(connection, f"SELECT {', '.join(columns)} FROM t ORDER BY id")
    return [dict(zip(columns, row, strict=True)) for row in found]


def unscaled(number: int) -> str:
    return base64.b64encode(number.to_bytes(number.bit_length() // 8 + 1, signed=True)).decode()


def debezium(physical: str, name: str) -> Json:
    return {"type": physical, "name": f"io.debezium.{name}", "version": 1}


def connect_type(physical: str, name: str, **parameters: str) -> Json:
    return {"type": physical, "name": f"org.apache.kafka.connect.data.{name}", "parameters": parameters}


def array(items: Json) -> Json:
    return {"type": "array", "items": items}


CENTS, DAYS = connect_type("bytes", "Decimal", scale="2"), debezium("int32", "time.Date")
MICRO_TIME, MICRO_TIMESTAMP = debezium("int64", "time.MicroTime"), debezium("int64", "time.MicroTimestamp")
DOCUMENT, VARIABLE = debezium("string", "data.Json"), debezium("struct", "data.VariableScaleDecimal")
# Each has a column's type, the field's schema, the value in the event, and the value in the table.
WITH_SCHEMA: list[tuple[str, Json, Any, Any]] = [
    ("bool", {"type": "boolean"}, True, True),
    ("int64", {"type": "int64"}, 2**63 - 1, 2**63 - 1),
    ("float64", {"type": "double"}, "-Infinity", float("-inf")),
    ("string", {"type": "string"}, 'a "b"\n\U0001f30a', 'a "b"\n\U0001f30a'),
    ("bytes", {"type": "bytes"}, "AP8=", b"\x00\xff"),
    ("uuid", debezium("string", "data.Uuid"), AN_ID, UUID(AN_ID)),
    ("decimal(12,2)", CENTS, unscaled(12_345), Decimal("123.45")),
    ("decimal(12,2)", CENTS, unscaled(-5), Decimal("-0.05")),
    ("decimal(12,2)", CENTS, unscaled(128), Decimal("1.28")),
    ("decimal(38,2)", CENTS, unscaled(1 - 10**38), Decimal(f"-{'9' * 36}.99")),
    ("decimal(12,2)", {"type": "string"}, "1234", Decimal(1234)),
    ("decimal(12,4)", VARIABLE, {"scale": 3, "value": unscaled(-1_500)}, Decimal("-1.5")),
    ("int64", VARIABLE, {"scale": -2, "value": unscaled(7)}, 700),
    ("string", CENTS, unscaled(150), "1.50"),
    ("date", DAYS, 20_513, date(2026, 3, 1)),
    ("date", connect_type("int32", "Date"), -1, date(1969, 12, 31)),
    ("time", debezium("int32", "time.Time"), 3_600_001, time(1, 0, 0, 1_000)),
    ("time", MICRO_TIME, 86_399_999_999, time.max),
    ("time", debezium("int64", "time.NanoTime"), 1_999, time(microsecond=1)),
    ("timestamp", debezium("int64", "time.Timestamp"), NOON_SECONDS * 10**3 + 1, NOON.replace(microsecond=1_000)),
    ("timestamp", connect_type("int64", "Timestamp"), NOON_SECONDS * 10**3, NOON),
    ("timestamp", MICRO_TIMESTAMP, -1, datetime(1969, 12, 31, 23, 59, 59, 999_999, UTC)),
    ("timestamp", debezium("int64", "time.NanoTimestamp"), NOON_SECONDS * 10**9 + 1_999, NOON.replace(microsecond=1)),
    ("timestamp", debezium("string", "time.ZonedTimestamp"), "2026-03-01T13:00:00+01:00", NOON),
    ("json", DOCUMENT, '{"a": [1, null]}', {"a": [1, None]}),
    ("json", DOCUMENT, '"text"', "text"),
    ("string", DOCUMENT, '{"a": 1}', '{"a": 1}'),
    ("list<date>", array(DAYS), [0, None], [date(1970, 1, 1), None]),
    ("list<decimal(12,2)>", array(CENTS), [unscaled(1)], [Decimal("0.01")]),
    ("list<json>", array(DOCUMENT), ['{"a": 1}'], [{"a": 1}]),
    ("list<string>", array({"type": "string"}), [], []),
]
# Each has a column, the value in the event, and the value in the table.
WITHOUT_SCHEMA: list[tuple[str | Json, Any, Any]] = [
    ("date", 20_513, date(2026, 3, 1)),
    ("list<date>", [-1], [date(1969, 12, 31)]),
    ({"type": "timestamp", "epochUnit": "us"}, NOON_SECONDS * 10**6, NOON),
    ("timestamp", "2026-03-01T12:00:00.000000Z", NOON),
    ({"type": "time", "epochUnit": "ms"}, 60_000, time(0, 1)),
    ("decimal(12,2)", "12.50", Decimal("12.5")),
    ("decimal(12,2)", 12.5, Decimal("12.5")),
    ("decimal(12,2)", {"scale": 1, "value": unscaled(-125)}, Decimal("-12.5")),
    ("float64", "Infinity", float("inf")),
    ("json", '{"a": 1}', {"a": 1}),
    ("uuid", AN_ID, UUID(AN_ID)),
    ("bytes", "AP8=", b"\x00\xff"),
]


def by_name(cases: list[Any], position: int) -> Json:
    return {f"c{number}": case[position] for number, case in enumerate(cases)}


def test_values_are_read_by_their_schema(client: Client, node: Node) -> None:
    columns, schemas, sent, expected = (by_name(WITH_SCHEMA, position) for position in range(4))
    client.put_table("t", mirror(columns))
    nulls = dict.fromkeys(columns)
    send(
        client,
        with_schema(event("c", 1, id=1, **sent), **schemas),
        with_schema(event("c", 2, id=2, **nulls), **schemas),
    )
    assert typed_rows(node, columns) == [expected, nulls]


def test_values_without_a_schema_are_read_by_their_column(client: Client, node: Node) -> None:
    columns, sent, expected = (by_name(WITHOUT_SCHEMA, position) for position in range(3))
    client.put_table("t", mirror(columns))
    send(client, event("c", 1, id=1, **sent), {"schema": None, "payload": event("c", 2, id=2, **sent)})
    assert typed_rows(node, columns) == [expected] * 2


def test_each_event_is_read_by_its_own_schema(client: Client, node: Node) -> None:
    columns = {"price": "decimal(12,3)"}
    client.put_table("t", mirror(columns))
    schemas = [connect_type("bytes", "Decimal", scale=scale) for scale in "232"]
    send(client, *(with_schema(event("c", 1, id=k, price=unscaled(5)), price=it) for k, it in enumerate(schemas)))
    assert [str(row["price"]) for row in typed_rows(node, columns)] == ["0.050", "0.005", "0.050"]


CHANGES = [
    event("r", 50, id=1, a="snapshot", b="large"),
    event("r", 50, id=2, a="snapshot", b="large"),
    # Its transaction was open during the snapshot, so its position is the earlier one.
    event("u", 40, id=1, a="updated", b=UNAVAILABLE),
    event("c", 60, id=3, a="created", b="large"),
    event("u", 70, id=3, a="cleared", b=None),
    # Unless the replica identity is FULL, only the key of a deleted row is real.
    event("d", 80, id=2, a="", b=UNAVAILABLE, unknown=0),
]


@pytest.mark.parametrize(
    ("versioned", "events"),
    [(False, CHANGES), (True, CHANGES), (True, CHANGES[::-1]), (True, CHANGES + CHANGES[:4])],
    ids=["unversioned", "versioned", "reversed", "replayed"],
)
def test_events_end_in_the_rows_of_the_source(client: Client, versioned: bool, events: list[Json]) -> None:
    client.put_table("t", mirror(versioned=versioned))
    for change in events:
        send(client, change)
    expected = [(1, "updated", "large"), (3, "cleared", None)]
    assert content(client) == expected
    client.optimize("t")
    assert content(client) == expected
    if versioned:
        assert client.column("SELECT lsn FROM t ORDER BY id") == [40, 70]


def test_events_come_as_an_array_or_from_a_file(client: Client, eddyline: Commands) -> None:
    client.put_table("t", mirror())
    client.call("POST", "/v1/tables/t/rows", [*CHANGES[:2], None])
    lines = "".join(json.dumps(change) + "\n" for change in [*CHANGES[2:], None])
    load = ("load", "--url", client.url, "--token", token_of("append"), "t")
    (eddyline.directory / "events").write_text(lines)
    eddyline.succeed(*load, "events")
    assert content(client) == [(1, "updated", "large"), (3, "cleared", None)]

    (eddyline.directory / "more").write_text(json.dumps([event("c", 90, id=4), event("t", 100)]))
    assert "truncate" in eddyline.fail(*load, "more").text
    assert ids(client) == [1, 3]


def test_placeholder_of_each_type_keeps_the_value(client: Client) -> None:
    encoded = base64.b64encode(UNAVAILABLE.encode()).decode()
    cases = [
        ({"type": "string", "nullable": False}, "large", UNAVAILABLE),
        ("json", '{"a": 1}', UNAVAILABLE),
        ("json", '{"a": "b"}', json.dumps({UNAVAILABLE: UNAVAILABLE})),
        ("bytes", "AP8=", encoded),
        ("list<string>", ["a"], [UNAVAILABLE]),
        ("list<bytes>", ["AP8="], [encoded]),
        ("list<int64>", [1], list(UNAVAILABLE.encode())),
        ("list<uuid>", [AN_ID], ["b68a35a7-17ad-35b3-af2a-ae46edb4545a"]),
    ]
    columns, values, placeholders = (by_name(cases, position) for position in range(3))
    client.put_table("t", mirror(columns | {"n": "int64"}))
    send(client, event("c", 1, id=1, n=1, **values))
    (before,) = client.query(f"SELECT {', '.join(columns)} FROM t")
    assert None not in before

    send(client, event("u", 2, id=1, n=2, **placeholders))

    assert client.query(f"SELECT n, {', '.join(columns)} FROM t") == [(2, *before)]


def test_events_without_a_row_are_skipped(client: Client) -> None:
    client.put_table("t", mirror())
    others = [
        None,
        {"schema": None, "payload": None},
        {"ts_ms": 1},
        {"status": "BEGIN", "id": "571:53195829", "event_count": None},
        {"schema": {"type": "struct"}, "payload": {"status": "END", "id": "571:53195832", "event_count": 2}},
        {"source": {}, "ddl": "DROP TABLE other", "tableChanges": []},
        event("m", 5) | {"message": {"prefix": "note", "content": "aGk="}},
    ]
    for other in others:
        assert send(client, other)["rows"] == 0, other
    assert send(client, *others, event("c", 6, id=1), *others)["rows"] == 1
    assert ids(client) == [1]


def test_bad_event_fails_the_append_and_says_why(client: Client) -> None:
    columns = {
        "a": "string",
        "price": "decimal(12,2)",
        "day": "date",
        "clock": "time",
        "at": "timestamp",
        "doc": "json",
    }
    client.put_table("t", mirror(columns))
    new = partial(event, "c", 1, id=1)
    bad: list[tuple[Any, str | None, str]] = [
        ({"id": 1, "a": "flat"}, None, "not flattened"),
        ({"id": 1, "status": "END"}, None, "not flattened"),
        ({"id": 1, "ddl": "text"}, None, "not flattened"),
        (event("x", 1, id=1), None, "unknown"),
        (event("d", 1), None, "REPLICA IDENTITY"),
        (event("c", None, id=1), None, "source.lsn"),
        (event("c", 1, a="no key"), "id", "primary key"),
        (new(extra=1), "extra", "no such column"),
        (new(a=UNAVAILABLE), "a", "REPLICA IDENTITY FULL"),
        (new(price=unscaled(12_345)), "price", "schemas.enable"),
        (new(at=NOON_SECONDS), "at", "epochUnit"),
        (new(clock=1), "clock", "epochUnit"),
        (new(doc="{"), "doc", ""),
        (with_schema(new(price="?"), price=CENTS), "price", "decimal"),
        (with_schema(new(price=unscaled(10**12)), price=CENTS), "price", "decimal(12,2)"),
        (with_schema(new(clock=86_400 * 10**6), clock=MICRO_TIME), "clock", "24:00"),
        (with_schema(new(day=-2_147_472_692), day=DAYS), "day", "infinite"),
        (with_schema(new(at=9_223_372_036_825_200_000), at=MICRO_TIMESTAMP), "at", "infinite"),
    ]
    error = refusal(lambda: send(client, new(), *(sent for sent, _, _ in bad)))

    assert error.code == "invalid_rows"
    for row, (fault, (_, column, words)) in enumerate(zip(error.details["rowErrors"], bad, strict=True), 1):
        assert (fault["row"], fault["column"]) == (row, column) and words in fault["message"], fault
    assert ids(client) == []


def test_bad_event_is_diverted_whole_and_unknown_fields_are_ignored(client: Client) -> None:
    client.put_table("t", mirror(badRows="divert", unknownFields="ignore"))
    bad = event("c", 1, id="one")
    assert send(client, bad, event("c", 2, id=2, a="a", other=UNAVAILABLE)) == {"rows": 1, "rejected": 1}
    assert content(client) == [(2, "a", None)]
    assert [json.loads(raw) for raw in client.column("SELECT raw FROM t_rejected")] == [bad]


def test_envelope_needs_a_key_and_an_integer_version_and_wraps_only_json(client: Client) -> None:
    for change, words in (({"primaryKey": [], "versionColumn": None}, "primaryKey"), ({"versionColumn": "a"}, "int64")):
        error = refusal(partial(client.put_table, "t", mirror() | change))
        assert error.code == "invalid_request" and words in error.message

    client.put_table("t", mirror())
    client.send(Request("POST", "/v1/tables/t/rows", {"content-type": "text/csv"}, b"id,a,b,lsn\n1,a,b,1\n"))
    client.call("POST", "/v1/query", {"sql": "INSERT INTO t VALUES (2, 'a', 'b', 1)"})
    assert content(client) == [(1, "a", "b"), (2, "a", "b")]


@pytest.mark.parametrize(("versioned", "stream"), [(False, None), (True, None), (True, "s")])
def test_truncate_removes_the_rows_before_it(client: Client, versioned: bool, stream: str | None) -> None:
    client.put_table("t", mirror(versioned=versioned))
    client.put_stream("t", "s")
    send(client, event("r", 50, id=1, a="old"), event("c", 10, id=2, a="old"), stream=stream)

    # The second round is a retry.
    for _ in range(2):
        send(client, event("c", 20, id=3), event("t", 30), event("c", 40, id=2, a="new"), stream=stream)
        assert content(client) == [(2, "new", None)]

    send(client, event("t", 60), stream=stream)
    assert ids(client) == []


@pytest.mark.parametrize(("fields", "named"), [(["id", "a", "price"], "price"), (["a"], "id")])
def test_truncate_of_another_table_is_refused(client: Client, fields: list[str], named: str) -> None:
    client.put_table("t", mirror())
    send(client, event("c", 10, id=1))

    error = refusal(lambda: send(client, with_schema(event("t", 20), **{name: {"type": "string"} for name in fields})))

    assert "another table's" in str(error) and named in str(error)
    assert ids(client) == [1]


def test_repeated_truncate_spares_later_versions(client: Client) -> None:
    client.put_table("t", mirror())
    for change in (event("c", 10, id=1), event("t", 20), event("c", 30, id=2), event("t", 20)):
        send(client, change)
    assert ids(client) == [2]


@pytest.mark.parametrize(("versioned", "stream_type"), [(False, "committed"), (True, "pending"), (True, "buffered")])
def test_truncate_is_refused_where_it_could_not_be_repeated(client: Client, versioned: bool, stream_type: str) -> None:
    client.put_table("t", mirror(versioned=versioned))
    client.put_stream("t", "s", stream_type)
    send(client, event("c", 10, id=1))

    error = refusal(lambda: send(client, event("t", 20), event("c", 30, id=2), stream="s"))

    assert error.code == "invalid_request" and "truncate" in error.message
    assert (ids(client), client.stream("t", "s")["nextOffset"]) == ([1], 0)


def test_refused_append_truncates_nothing_and_a_truncate_can_be_undone(client: Client) -> None:
    appender, writer = (replace(client, token=token_of(rights)) for rights in ("append", "write"))
    client.put_table("t", mirror())
    send(appender, event("c", 10, id=1))

    assert refusal(lambda: send(appender, event("t", 20), event("c", 30, id=2))).code == "forbidden"
    assert refusal(lambda: send(writer, event("t", 20), event("c", 30, id="two"))).code == "invalid_rows"
    assert ids(client) == [1]

    send(writer, event("t", 20), event("c", 30, id=2))
    assert ids(client) == [2]
    (mutation,) = client.column("SELECT id FROM system.mutations WHERE caller = 'write'")
    client.change(f"UNDO MUTATION '{mutation}'")
    assert ids(client) == [1, 2]

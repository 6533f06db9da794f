"""Columns are renamed and dropped, and structs gain fields, with no file rewritten."""

import json
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet
import pytest

from harness.client import Client, refusal
from harness.commands import Commands
from harness.node import Node

# Iceberg reserves the field ids above this.
MAX_FIELD_ID = 2_147_483_447


def column(name: str, kind: str = "string", **options: object) -> dict[str, Any]:
    return {"name": name, "type": kind, **options}


K, A, B = column("k", "int64"), column("a"), column("b")
SPEC = {"columns": [K, A, B], "primaryKey": ["k"]}
RESHAPED = {
    "columns": [column("id", "int64", renamedFrom="k"), column("name", renamedFrom="a")],
    "primaryKey": ["id"],
    "dropColumns": ["b"],
}


@pytest.fixture
def client(quiet_node: Node) -> Iterator[Client]:
    client = Client(quiet_node.url)
    yield client
    client.purge_table("t")


def patch(client: Client, change: object) -> Any:
    return client.call("PATCH", "/v1/tables/t", change)["spec"]


def convert(client: Client) -> None:
    assert client.change("DELETE FROM t WHERE false") == 0


def create(client: Client, spec: dict[str, Any] = SPEC) -> None:
    """Row 1 is in a file, and row 2 in the log."""
    client.put_table("t", spec)
    client.append("t", None, [{"k": 1, "a": "a1", "b": "b1"}])
    convert(client)
    client.append("t", None, [{"k": 2, "a": "a2", "b": "b2"}])


def content(client: Client) -> Any:
    return client.call("POST", "/v1/query", {"sql": "SELECT * FROM t ORDER BY 1"})["rows"]


def files(client: Client, quiet_node: Node) -> dict[Path, bytes]:
    paths = [quiet_node.data_dir / "store" / path for path in client.column("SELECT path FROM system.files")]
    return {path: path.read_bytes() for path in paths}


@pytest.mark.parametrize("way", ["sql", "put", "patch", "apply"])
def test_rename_and_drop_rewrite_nothing(client: Client, quiet_node: Node, eddyline: Commands, way: str) -> None:
    def reshape() -> None:
        if way == "put":
            client.put_table("t", RESHAPED)
        elif way == "patch":
            patch(client, RESHAPED)
        else:
            manifest = {"kind": "Table", "metadata": {"name": "t"}, "spec": {"cluster": "main", **RESHAPED}}
            eddyline.succeed("apply", "--url", client.url, "-f", "-", stdin=json.dumps(manifest).encode())

    create(client)
    stored = files(client, quiet_node)
    if way == "sql":
        for change in ("RENAME COLUMN k TO id", "RENAME a TO name", "DROP COLUMN b", "DROP IF EXISTS b"):
            client.execute(f"ALTER TABLE t {change}")
    else:
        reshape()
        version = client.status("t")["schemaVersion"]
        reshape()
        assert client.status("t")["schemaVersion"] == version

    assert content(client) == [{"id": 1, "name": "a1"}, {"id": 2, "name": "a2"}]
    assert files(client, quiet_node) == stored
    assert client.table("t")["spec"] == {"columns": [column("id", "int64"), column("name")], "primaryKey": ["id"]}
    for gone in ("k", "a", "b"):
        assert refusal(partial(client.query, f"SELECT {gone} FROM t")).code == "invalid_query"
        assert refusal(partial(client.append, "t", None, [{"id": 3, gone: "3"}])).code == "invalid_rows"

    client.append("t", None, [{"id": 1, "name": "newer"}])
    expected = [{"id": 1, "name": "newer"}, {"id": 2, "name": "a2"}]
    assert content(client) == expected
    client.optimize("t")
    assert content(client) == expected
    client.verify("t")


def test_options_and_indexes_follow_a_renamed_column(client: Client) -> None:
    def spec(k: str, n: str, at: str, text: str, doc: str) -> dict[str, Any]:
        return {
            "columns": [
                column(k, "int64"),
                column(n, "int64"),
                column(at, "timestamp"),
                column(text),
                column(doc, "json", hints={"user": "int64"}),
            ],
            "primaryKey": [k],
            "versionColumn": n,
            "clusterBy": [at],
            "retention": {"column": at, "period": "36500d"},
            "indexes": [{"column": text, "type": "text"}],
            "projections": [{"name": "by_text", "clusterBy": [text]}],
            "input": {"unknownFields": "keep", "keepIn": doc, "badRows": "error"},
        }

    old = ["k", "n", "at", "body", "doc"]
    new = [f"{name}2" for name in old]
    client.put_table("t", spec(*old))
    client.append("t", None, [{"k": k, "n": 5, "at": "2026-03-01", "body": f"word{k}", "user": k} for k in range(3)])
    client.optimize("t")

    for before, after in zip(old, new, strict=True):
        client.execute(f"ALTER TABLE t RENAME COLUMN {before} TO {after}")

    assert client.table("t")["spec"] == spec(*new)
    client.append("t", None, [{"k2": 1, "n2": 4, "body2": "too old"}])
    for condition in ("has_token(body2, 'word1')", "body2 = 'word1'", "doc2.user = 1"):
        assert client.query(f"SELECT k2, n2 FROM t WHERE {condition}") == [(1, 5)], condition


def test_column_takes_the_name_that_another_gives_up(client: Client) -> None:
    create(client)
    assert client.column("SELECT k FROM t WHERE b = 'a1'") == []
    for _ in range(2):
        client.put_table("t", SPEC | {"columns": [K, column("b", renamedFrom="a"), column("c", renamedFrom="b")]})
        assert content(client) == [{"k": k, "b": f"a{k}", "c": f"b{k}"} for k in (1, 2)]
        assert client.column("SELECT k FROM t WHERE b = 'a1'") == [1]


def test_change_that_would_lose_or_confuse_values_is_refused(client: Client) -> None:
    create(client)
    before = client.table("t")["spec"], content(client)
    changes: list[tuple[dict[str, Any], str, str]] = [
        ({"columns": [K, A]}, "incompatible_schema", "dropColumns"),
        ({"columns": [K, A, column("c")]}, "incompatible_schema", "renamedFrom"),
        ({"columns": [K, B, A]}, "incompatible_schema", "moved"),
        ({"columns": [K, A, B], "dropColumns": ["b"]}, "invalid_request", "both"),
        ({"columns": [K, B | {"renamedFrom": "a"}, A | {"renamedFrom": "b"}]}, "incompatible_schema", "swap"),
        ({"columns": [K, A, column("c", "int64", renamedFrom="b")]}, "incompatible_schema", "widen"),
        ({"columns": [A, B], "dropColumns": ["k"], "primaryKey": ["a"]}, "incompatible_schema", "primaryKey"),
    ]
    for change, code, word in changes:
        for send in (partial(client.put_table, "t", SPEC | change), partial(patch, client, change)):
            error = refusal(send)
            assert error.code == code and word in error.message, (change, error)
    for sql, word in (
        ("DROP COLUMN k", "primaryKey"),
        ("DROP COLUMN c", "no column"),
        ("RENAME COLUMN c TO d", "no column"),
        ("RENAME COLUMN a TO B", "already"),
        ("RENAME COLUMN a TO _change_type", "reserved"),
    ):
        assert word in refusal(partial(client.execute, f"ALTER TABLE t {sql}")).message, sql
    assert (client.table("t")["spec"], content(client)) == before


def test_view_holds_the_columns_that_it_names(client: Client) -> None:
    create(client)
    client.execute("CREATE VIEW named AS SELECT k FROM t WHERE a = 'a1'")
    for change in (
        lambda: client.execute("ALTER TABLE t DROP COLUMN a"),
        lambda: client.execute("ALTER TABLE t RENAME COLUMN k TO id"),
        lambda: client.put_table("t", RESHAPED),
    ):
        assert 'the view "named"' in refusal(change).message

    client.execute("ALTER TABLE t DROP COLUMN b")
    assert client.column("SELECT k FROM named") == [1]
    client.execute("DROP VIEW named")
    client.execute("ALTER TABLE t DROP COLUMN a")
    assert content(client) == [{"k": 1}, {"k": 2}]


def test_patch_changes_one_key_and_leaves_the_rest(client: Client) -> None:
    create(
        client,
        SPEC | {"eraseWithin": "3d", "input": {"unknownFields": "ignore"}, "settings": {"use_primary_key": False}},
    )
    spec = client.table("t")["spec"]

    assert patch(client, {}) == spec
    spec["commitDelay"] = "1ms"
    assert patch(client, {"commitDelay": "1ms"}) == spec
    spec["settings"]["use_skip_indexes"] = False
    assert patch(client, {"settings": {"use_skip_indexes": False}}) == spec
    del spec["eraseWithin"]
    assert patch(client, {"eraseWithin": None}) == spec
    spec["columns"].pop()
    assert patch(client, {"dropColumns": ["b"]}) == patch(client, {"dropColumns": ["b"]}) == spec

    for bad in ({"colour": "red"}, {"columns": None}, {"undoWindow": "soon"}, ["b"]):
        assert refusal(partial(patch, client, bad)).code == "invalid_request", bad
    assert refusal(lambda: client.call("PATCH", "/v1/tables/missing", SPEC)).code == "table_not_found"
    assert client.table("t")["spec"] == spec


@pytest.mark.parametrize("key", [{}, {"primaryKey": ["k"]}], ids=["plain", "keyed"])
@pytest.mark.parametrize("default", [None, "fresh"])
def test_dropped_values_never_show_in_a_new_column_of_that_name(
    client: Client, key: dict[str, Any], default: str | None
) -> None:
    create(client, {"columns": [K, A, B], "indexes": [{"column": "b", "type": "bloom"}], **key})

    def assert_b_is(values: dict[int, str | None]) -> None:
        # The second round is answered from what the first has cached.
        for _ in range(2):
            assert client.query("SELECT k, b FROM t ORDER BY k") == list(values.items())
            for value in ("b1", "b2", "fresh", None):
                condition = "b IS NULL" if value is None else f"b = '{value}'"
                expected = [k for k, held in values.items() if held == value]
                assert client.column(f"SELECT k FROM t WHERE {condition} ORDER BY k") == expected, condition
            present = [value for value in values.values() if value is not None]
            assert client.query("SELECT count(b), min(b) FROM t") == [(len(present), min(present, default=None))]

    assert_b_is({1: "b1", 2: "b2"})
    client.execute("ALTER TABLE t DROP COLUMN b")
    patch(client, {"columns": [K, A, column("b", default=default)], "indexes": [{"column": "b", "type": "bloom"}]})

    assert_b_is({1: default, 2: default})
    client.append("t", None, [{"k": 3, "b": "b1"}])
    for rewrite in (convert, lambda client: client.optimize("t")):
        rewrite(client)
        assert_b_is({1: default, 2: default, 3: "b1"})


def test_dropped_document_never_shows_through_the_hints_of_a_new_one(client: Client) -> None:
    spec = {"columns": [K, column("doc", "json", hints={"user": "int64"})]}
    client.put_table("t", spec)
    client.append("t", None, [{"k": 1, "doc": {"user": 7}}])
    convert(client)
    assert client.query("SELECT k, doc.user FROM t WHERE doc.user = 7") == [(1, 7)]

    patch(client, {"dropColumns": ["doc"]})
    client.put_table("t", spec)

    assert client.query("SELECT k, doc.user FROM t WHERE doc.user = 7") == []
    assert client.query("SELECT doc, doc.user FROM t") == [(None, None)]


def test_struct_gains_fields_also_within_a_list(client: Client) -> None:
    def spec(point: str) -> dict[str, Any]:
        return {"columns": [K, column("one", f"struct<{point}>"), column("many", f"list<struct<{point}>>")]}

    old, new = {"x": 1, "inner": {"p": "q"}}, {"w": True, "x": 2, "inner": {"p": "r", "n": 3}, "tags": ["t"]}
    client.put_table("t", spec("x int32, inner struct<p string>"))
    client.append("t", None, [{"k": 1, "one": old, "many": [old, None]}, {"k": 2}])
    convert(client)
    client.append("t", None, [{"k": 3, "one": old, "many": []}])

    client.put_table("t", spec("w bool, x int64, inner struct<p string, n int64>, tags list<string>"))
    client.append("t", None, [{"k": 4, "one": new, "many": [new]}])

    widened = {"w": None, "x": 1, "inner": {"p": "q", "n": None}, "tags": None}
    expected = [(1, widened, [widened, None]), (2, None, None), (3, widened, []), (4, new, [new])]
    for rewrite in (lambda: None, lambda: client.optimize("t")):
        rewrite()
        assert client.query("SELECT * FROM t ORDER BY k") == expected
        assert client.column("SELECT k FROM t WHERE one.w") == [4]
        assert client.column("SELECT k FROM t WHERE one.w IS NULL ORDER BY k") == [1, 2, 3]
    client.verify("t")
    assert refusal(lambda: client.put_table("t", spec("x int64"))).code == "incompatible_schema"


def field_ids(fields: Iterable[pa.Field], prefix: str = "") -> dict[str, int]:
    """The id of each field and of those nested in it, by path."""
    ids = {}
    for field in fields:
        ids[prefix + field.name] = int(field.metadata[b"PARQUET:field_id"])
        ids |= field_ids(map(field.type.field, range(field.type.num_fields)), f"{prefix}{field.name}.")
    return ids


def test_field_ids_are_in_range_and_outlast_a_change_of_shape(client: Client, quiet_node: Node) -> None:
    def ids_after_writing(row: dict[str, Any]) -> dict[str, int]:
        client.append("t", None, [row])
        client.optimize("t")
        (path,) = files(client, quiet_node)
        ids = field_ids(pyarrow.parquet.read_schema(path))
        assert len(set(ids.values())) == len(ids)
        assert all(0 < number <= MAX_FIELD_ID for number in ids.values()), ids
        return ids

    doc = column("doc", "json", hints={"user": "int64"})
    client.put_table("t", SPEC | {"columns": [K, A, B, column("points", "list<struct<x int64>>"), doc]})
    before = ids_after_writing({"k": 1})
    assert [before[name] for name in ("k", "a", "b", "points", "doc")] == [1, 2, 3, 4, 5]

    places = column("places", "list<struct<w int64, x int64>>", renamedFrom="points")
    patch(client, RESHAPED | {"columns": [*RESHAPED["columns"], places, doc]})
    client.execute("ALTER TABLE t ADD COLUMN b text")
    after = ids_after_writing({"id": 1})

    assert [after[name] for name in ("id", "name", "places", "doc", "b")] == [1, 2, 4, 5, 6]
    derived = {path.replace("points", "places"): number for path, number in before.items() if number > 5}
    assert any(path.endswith(".x") for path in derived) and any(path.startswith("_eddyline_") for path in derived)
    assert derived.items() <= after.items()
    assert 3 not in after.values()

"""A patch sets only the fields that it has, and patches end in the same row in whatever order they arrive."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from itertools import permutations
from typing import Any

import pyarrow as pa
import pytest

from harness.client import Client, refusal
from harness.cluster import Cluster
from harness.commands import Commands
from harness.distributed import ROW_GROUP_ROWS, append_arrow, distributed_over, start_three_servers
from harness.exchange import Request
from harness.node import Node

Row = dict[str, Any]
K, N = {"name": "k", "type": "int64"}, {"name": "n", "type": "int64"}
A, B = {"name": "a", "type": "string"}, {"name": "b", "type": "string"}
C = {"name": "c", "type": "int64", "default": 7}
UNVERSIONED = {"columns": [K, N, A, B, C], "primaryKey": ["k"]}
SPEC = UNVERSIONED | {"versionColumn": "n"}
DELETE = {"_change_type": "delete"}


def patch(**fields: object) -> Row:
    return {"_change_type": "patch", **fields}


# A key's changes, oldest first, and the values of a, b and c that they end in.
HISTORIES: list[tuple[list[Row], tuple[Any, ...] | None]] = [
    ([{"a": "1", "b": "1", "c": 1}, patch(a="2", b="2"), patch(b=None), patch(a="4")], ("4", None, 1)),
    ([patch(a="1", c=1), patch(b="2"), patch(a="3"), patch()], ("3", "2", 1)),
    ([patch(a="1", c=1), {"b": "2"}, patch(b="3"), patch(a="4")], ("4", "3", 7)),
    ([{"a": "1", "c": 1}, patch(b="2"), DELETE, patch(a="4")], ("4", None, 7)),
    ([patch(a="1"), DELETE, {"b": "3", "c": 3}, patch(c=None)], (None, "3", None)),
    ([{"a": "1"}, patch(b="2"), patch(c=3), {"b": "4"}], (None, "4", 7)),
    ([{"a": "1"}, patch(b="2"), patch(c=3), DELETE], None),
]


@pytest.fixture
def client(quiet_node: Node) -> Iterator[Client]:
    client = Client(quiet_node.url)
    yield client
    client.purge_table("t")


def settle(client: Client) -> None:
    """Any DELETE converts the log, and settles a table that has patches."""
    assert client.change("DELETE FROM t WHERE false") == 0


def content(client: Client) -> list[tuple[Any, ...]]:
    found = client.query("SELECT * FROM t ORDER BY k")
    assert client.count("t") == len(found)
    return found


def at_each_stage(client: Client) -> Iterator[str]:
    yield "as appended"
    settle(client)
    yield "settled"
    client.optimize("t")
    yield "merged"


@pytest.mark.parametrize("place", ["log", "half settled", "settled", "merged", "unsettled files"])
def test_every_order_of_arrival_ends_in_the_same_row(client: Client, place: str) -> None:
    # Each order of each history has a key of its own.
    orders = [(order, end) for changes, end in HISTORIES for order in permutations(enumerate(changes, 1))]
    client.put_table("t", SPEC)
    for step in range(4):
        client.append(
            "t", None, [{"k": k, "n": order[step][0], **order[step][1]} for k, (order, _) in enumerate(orders)]
        )
        if place == "settled" or (place, step) == ("half settled", 1):
            settle(client)
        elif place == "merged":
            client.optimize("t")
        elif place == "unsettled files":
            client.execute("TRUNCATE t")
    if place == "unsettled files":
        # A job would settle new files at once. Those that an undo brings back stay unsettled on this node.
        for mutation in sorted(client.column("SELECT id FROM system.mutations"), key=int, reverse=True):
            client.execute(f"UNDO MUTATION '{mutation}'")
        assert set(client.column("SELECT settled FROM system.files")) == {False}

    expected = [(k, 4, *end) for k, (_, end) in enumerate(orders) if end is not None]
    for stage in at_each_stage(client):
        assert content(client) == expected, stage
    client.verify("t")


def test_without_a_version_column_the_later_patch_wins(client: Client) -> None:
    client.put_table("t", UNVERSIONED)
    client.append("t", None, [{"k": k, **changes[0]} for k, (changes, _) in enumerate(HISTORIES)])
    settle(client)
    client.append("t", None, [{"k": k, **row} for k, (changes, _) in enumerate(HISTORIES) for row in changes[1:]])

    for stage in at_each_stage(client):
        assert content(client) == [(k, None, *end) for k, (_, end) in enumerate(HISTORIES) if end is not None], stage


@pytest.mark.parametrize("way", ["csv", "arrow", "load csv", "load json"])
def test_each_kind_of_input_takes_patches(client: Client, eddyline: Commands, way: str) -> None:
    client.put_table("t", SPEC)
    client.append("t", None, [{"k": k, "n": 1, "a": "a", "b": "b", "c": 1} for k in range(5)])
    kinds = ["patch", 'patch["b"]', "PATCH", "upsert", "delete"]
    rows = [{"k": k, "n": 2, "a": "A", "b": None if k == 2 else "B", "_change_type": kinds[k]} for k in range(5)]
    csv = b'k,n,a,b,_change_type\n0,2,A,B,patch\n1,2,A,B,"patch[""b""]"\n2,2,A,,PATCH\n3,2,A,B,upsert\n4,2,A,B,delete\n'

    if way == "csv":
        client.send(Request("POST", "/v1/tables/t/rows", {"content-type": "text/csv"}, csv))
    elif way == "arrow":
        append_arrow(client, "t", pa.Table.from_pylist(rows))
    else:
        (eddyline.directory / "rows").write_bytes(csv if way == "load csv" else json.dumps(rows).encode())
        eddyline.succeed("load", "--url", client.url, "t", "rows")

    assert content(client) == [(0, 2, "A", "B", 1), (1, 2, "a", "B", 1), (2, 2, "A", None, 1), (3, 2, "A", "B", 7)]


def test_bad_patch_is_a_bad_row(client: Client) -> None:
    client.put_table("t", SPEC | {"columns": [K, N, A | {"nullable": False}, B, C]})
    for row, culprit in (
        (patch(n=1, a="x"), "k"),
        (patch(k=1, a="x"), "n"),
        (patch(k=1, n=1, a=None), "a"),
        (patch(k=1, n=1, c="many"), "c"),
        (patch(k=1, n=1, d=1), "d"),
        ({"k": 1, "n": 1, "_change_type": 'patch["a"]'}, "a"),
        ({"k": 1, "n": 1, "a": "x", "_change_type": 'patch["d"]'}, "_change_type"),
        ({"k": 1, "n": 1, "a": "x", "_change_type": "patch[a]"}, "_change_type"),
        ({"k": 1, "n": 1, "a": "x", "_change_type": "merge"}, "_change_type"),
    ):
        error = refusal(partial(client.append, "t", None, [row]))
        assert [fault["column"] for fault in error.details["rowErrors"]] == [culprit], row
    assert client.count("t") == 0


@pytest.mark.parametrize("between", [lambda _: None, settle], ids=["log", "settled"])
def test_row_waits_hidden_for_a_value_that_it_needs(client: Client, between: Callable[[Client], None]) -> None:
    client.put_table("t", SPEC | {"columns": [K, N, A | {"nullable": False}, B, C | {"nullable": False}]})
    client.append("t", None, [patch(k=k, n=3, b="early") for k in range(3)])
    between(client)
    assert content(client) == []
    assert client.column("SELECT k FROM t WHERE b = 'early'") == []

    client.append("t", None, [{"k": 0, "n": 1, "a": "whole", "c": 1}, patch(k=1, n=2, a="patched")])
    for stage in at_each_stage(client):
        assert content(client) == [(0, 3, "whole", "early", 1), (1, 3, "patched", "early", 7)], stage

    assert client.change("DELETE FROM t") == 2
    client.append("t", None, [patch(k=2, n=4, a="last")])
    assert content(client) == [(2, 4, "last", "early", 7)]


def test_filters_top_n_and_bulk_reads_see_the_patched_rows(client: Client) -> None:
    doc = {"name": "doc", "type": "json", "hints": {"user": "int64"}}
    indexes = [{"column": "a", "type": "bloom"}, {"column": "b", "type": "text"}]
    client.put_table("t", SPEC | {"columns": [K, N, A, B, C, doc], "clusterBy": ["c"], "indexes": indexes})
    rows = {k: {"k": k, "n": 1, "a": f"a{k}", "b": f"word{k}", "c": k, "doc": {"user": k}} for k in range(3_000)}
    client.append("t", None, rows.values())
    client.optimize("t")
    changes: dict[int, Row] = {
        0: {"c": 9_000},
        1: {"a": "moved"},
        2: {"doc": {"user": -2}},
        2_998: {"b": "other text"},
        2_999: {"c": -1},
    }
    client.append("t", None, [patch(k=k, n=2, **change) for k, change in changes.items()])
    for k, change in changes.items():
        rows[k] |= change

    answers = {
        "SELECT k, a FROM t ORDER BY c LIMIT 3": [(2_999, "a2999"), (1, "moved"), (2, "a2")],
        "SELECT k, b FROM t ORDER BY c DESC LIMIT 2": [(0, "word0"), (2_998, "other text")],
        "SELECT k, a FROM t ORDER BY doc.user LIMIT 2": [(2, "a2"), (0, "a0")],
        "SELECT k, c FROM t WHERE a IN ('a0', 'a1')": [(0, 9_000)],
        "SELECT k FROM t WHERE a = 'moved' AND b = 'word1'": [(1,)],
        "SELECT a FROM t WHERE k = 2999": [("a2999",)],
        "SELECT k FROM t WHERE c BETWEEN 0 AND 1": [(1,)],
        "SELECT k FROM t WHERE has_token(b, 'other')": [(2_998,)],
        "SELECT k FROM t WHERE has_token(b, 'word2998')": [],
        "SELECT k, doc.user FROM t WHERE doc.user < 3 ORDER BY k": [(0, 0), (1, 1), (2, -2)],
        "SELECT count(*), min(c), max(c), sum(n) FROM t": [(3_000, -1, 9_000, 3_005)],
    }
    for stage in at_each_stage(client):
        assert {sql: client.query(sql) for sql in answers} == answers, stage
        read = client.open_read("t", columns=["k", "a", "c"], filter="c <> 5", maxParts=3)
        parts = [pa.ipc.open_stream(client.read_part("t", read["id"], part)) for part in range(read["parts"])]
        found = sorted(tuple(row.values()) for part in parts for row in part.read_all().to_pylist())
        assert found == [(k, row["a"], row["c"]) for k, row in rows.items() if k != 5], stage
        client.close_read("t", read["id"])


def test_update_and_delete_work_on_the_patched_rows(client: Client) -> None:
    client.put_table("t", SPEC)
    client.append("t", None, [{"k": k, "n": 1, "a": "a", "b": "b", "c": k} for k in range(3)])
    client.append("t", None, [patch(k=0, n=5, a="edit"), patch(k=1, n=5, a="remove")])

    assert client.change("UPDATE t SET b = a || b WHERE a = 'edit' AND c = 0") == 1
    assert client.change("DELETE FROM t WHERE a = 'remove' AND c = 1") == 1
    assert content(client) == [(0, 5, "edit", "editb", 0), (2, 1, "a", "b", 2)]

    # An updated value has the row's version, so a late patch changes only the other values.
    client.append("t", None, [patch(k=k, n=3, b="late", c=30) for k in range(2)])
    assert content(client) == [(0, 5, "edit", "editb", 30), (2, 1, "a", "b", 2)]
    client.append("t", None, [patch(k=1, n=6, b="anew")])
    for stage in at_each_stage(client):
        assert content(client) == [(0, 5, "edit", "editb", 30), (1, 6, None, "anew", 7), (2, 1, "a", "b", 2)], stage
    client.verify("t")


def test_patch_of_a_pending_stream_counts_only_once_committed(client: Client) -> None:
    client.put_table("t", SPEC)
    client.put_stream("t", "s", "pending")
    client.append("t", "s", [patch(k=1, n=2, a="pending", b="pending")])
    client.append("t", None, [{"k": 1, "n": 1, "a": "a", "c": 1}, patch(k=1, n=3, b="b")])
    client.finalize("t", "s")
    client.optimize("t")
    assert content(client) == [(1, 3, "a", "b", 1)]

    client.commit("t", ["s"])
    for stage in at_each_stage(client):
        assert content(client) == [(1, 3, "pending", "b", 1)], stage


def test_patch_follows_its_columns_through_a_change_of_shape(client: Client) -> None:
    client.put_table("t", SPEC)
    client.append("t", None, [patch(k=1, n=5, a="a5", b="b5")])
    for change in ("RENAME COLUMN a TO z", "DROP COLUMN b", "ADD COLUMN b text"):
        client.execute(f"ALTER TABLE t {change}")
    client.append("t", None, [patch(k=1, n=4, z="z4", b="b4")])

    for stage in at_each_stage(client):
        assert client.query("SELECT n, z, b FROM t") == [(5, "a5", "b4")], stage


def test_patch_does_not_revive_the_values_of_an_expired_row(client: Client) -> None:
    at = {"name": "at", "type": "date"}
    client.put_table("t", SPEC | {"columns": [K, N, A, at], "retention": {"column": "at", "period": "1d"}})
    client.append("t", None, [{"k": 1, "n": 1, "a": "expired", "at": "2001-01-01"}])
    client.append("t", None, [patch(k=1, n=2, at="2999-01-01")])

    for stage in at_each_stage(client):
        assert content(client) == [(1, 2, None, "2999-01-01")], stage


def test_distributed_query_sees_each_patched_row_once(cluster: Cluster) -> None:
    start_three_servers(cluster)
    clients, count = cluster.clients(), 2 * ROW_GROUP_ROWS + 5_000
    clients[0].put_table("t", SPEC | {"columns": [K, N, C], "settings": {"min_rows_for_distributed_query": 100_000}})
    append_arrow(clients[0], "t", pa.table({"k": range(count), "n": [1] * count, "c": [2] * count}))
    clients[0].optimize("t")
    # One key in each row group, and a new one.
    keys = [0, ROW_GROUP_ROWS, 2 * ROW_GROUP_ROWS, count]
    clients[1].append("t", None, [patch(k=k, n=3) for k in keys])
    clients[2].append("t", None, [patch(k=k, n=2, c=100) for k in keys[:2]])

    with distributed_over(clients, clients[0]):
        found = clients[0].query("SELECT n, c, count(*) FROM t GROUP BY n, c ORDER BY n, c")
    assert found == [(1, 2, count - 3), (3, 2, 1), (3, 7, 1), (3, 100, 2)]

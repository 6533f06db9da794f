"""Deletes and upserts mean the same whichever server takes them."""

from itertools import product

import pytest

from harness.client import RetryingClient
from harness.cluster import PATIENT, STILL, Cluster
from harness.numbered import SPEC, assert_holds, numbered

KEYED = {
    "columns": [{"name": "k", "type": "int64", "nullable": False}, {"name": "v", "type": "string"}],
    "primaryKey": ["k"],
}
VERSIONED = {
    "columns": [
        {"name": "k", "type": "int64", "nullable": False},
        {"name": "version", "type": "int64", "nullable": False},
        {"name": "v", "type": "string"},
    ],
    "primaryKey": ["k"],
    "versionColumn": "version",
}


def test_row_just_acknowledged_is_deleted_through_another_server(cluster: Cluster) -> None:
    cluster.flags |= STILL | PATIENT
    cluster.start(workers=1)
    clients = cluster.clients()
    clients[0].put_table("t", SPEC)
    clients[0].put_stream("t", "s")
    kept = []
    for key, (stream, writer) in enumerate(product([None, "s"], range(3))):
        kept.append(100 + key)
        clients[writer].append("t", stream, numbered([key, 100 + key]))
        assert clients[writer - 1].change(f"DELETE FROM t WHERE k = {key}") == 1
        for client in clients:
            assert_holds(client, kept)

    # A DELETE does not affect rows that are appended after it, even if they match its condition.
    clients[0].append("t", "s", numbered([0]), offset=6)
    assert_holds(clients[1], [0, *kept])
    clients[1].optimize("t")
    for client in clients:
        assert_holds(client, [0, *kept])
    clients[2].verify("t")


@pytest.mark.parametrize("compacts", ["after the delete", "after each step"])
def test_greatest_version_wins_and_a_deleted_key_stays_deleted(cluster: Cluster, compacts: str) -> None:
    cluster.flags |= STILL | PATIENT
    cluster.start(workers=1)
    clients = cluster.clients()
    clients[0].put_table("t", VERSIONED)

    def write(version: int, change: str, expected: list[tuple[int, str]]) -> None:
        row = {"k": 1, "version": version, "_change_type": change}
        clients[version % 3].append("t", None, [row if change == "delete" else {**row, "v": f"at {version}"}])
        assert [client.query("SELECT version, v FROM t") for client in clients] == [expected] * 3
        if change == "delete" or compacts == "after each step":
            clients[version % 3 - 1].optimize("t")
            assert [client.query("SELECT version, v FROM t") for client in clients] == [expected] * 3
        assert [client.count("t") for client in clients] == [len(expected)] * 3

    write(16, "upsert", [(16, "at 16")])
    write(15, "upsert", [(16, "at 16")])
    write(20, "delete", [])
    assert clients[0].query("SELECT stored_rows - removed_rows, tombstones FROM system.files") == [(1, 1)]
    write(19, "upsert", [])
    write(21, "upsert", [(21, "at 21")])
    clients[0].verify("t")


def test_later_row_wins_across_servers_streams_and_writers(cluster: Cluster) -> None:
    cluster.flags |= STILL
    cluster.start(workers=0)
    anyone = RetryingClient(cluster.urls)
    anyone.put_table("t", KEYED)
    for stream in "ab":
        anyone.put_stream("t", stream)
    newest: dict[int, str] = {}

    def assert_newest() -> None:
        for client in cluster.clients():
            assert client.query("SELECT k, v FROM t ORDER BY k") == sorted(newest.items())

    def write_in_turn(era: str, keys: range) -> str:
        """Upserts `keys` through every server and stream, checking each time. Returns the URL of the table's owner."""
        for url, stream in product(cluster.urls(), ["a", None, "b"]):
            value = f"{era}, through {url} to {stream}"
            rows = [{"k": key, "v": v} for v in ("earlier in the same append", value) for key in keys]
            reply = RetryingClient(lambda url=url: [url]).append("t", stream, rows)
            newest.update(dict.fromkeys(keys, value))
            assert_newest()
        return reply.headers["eddyline-owner"]

    # Each new owner takes fewer rows than the previous one. So if rows were ordered by a counter that restarts with
    # each owner, the older rows would wrongly win.
    cluster.server_at(write_in_turn("at first", range(40))).kill()
    writer = cluster.server_at(write_in_turn("after a kill", range(10)))
    anyone.optimize("t")
    assert_newest()
    newest[0] = "in the log of the server that shuts down"
    RetryingClient(lambda: [writer.url]).append("t", "a", [{"k": 0, "v": newest[0]}])
    writer.terminate()
    write_in_turn("after a shutdown", range(3))
    anyone.append("t", None, [{"k": 1, "_change_type": "delete"}])
    del newest[1]
    assert_newest()
    anyone.optimize("t")
    assert_newest()
    anyone.verify("t")

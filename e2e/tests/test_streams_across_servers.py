"""A stream behaves the same whichever server takes each request."""

from functools import partial

import pytest

from harness.client import Client, RetryingClient, refusal
from harness.cluster import STILL, Cluster
from harness.waiting import wait_until

SPEC = {"columns": [{"name": "v", "type": "string"}]}
Trio = tuple[Client, Client, Client]


def values(letters: str) -> list[dict[str, str]]:
    return [{"v": letter} for letter in letters]


def assert_everywhere(cluster: Cluster, letters: str) -> None:
    for url in cluster.urls():
        assert Client(url).column("SELECT v FROM t ORDER BY v") == list(letters)


@pytest.fixture
def servers(cluster: Cluster) -> Trio:
    cluster.flags |= STILL
    cluster.start(workers=1)
    first, second, third = (Client(url) for url in cluster.urls())
    first.put_table("t", SPEC)
    return first, second, third


def test_every_server_forwards_to_the_one_owner(cluster: Cluster, servers: Trio) -> None:
    servers[0].put_stream("t", "s")
    replies = [server.append("t", "s", values("abc"[offset]), offset) for offset, server in enumerate(servers)]
    owners = {reply.headers["eddyline-owner"] for reply in replies}
    assert len(owners) == 1
    assert {server.stream("t", "s")["server"] for server in servers} == owners
    assert [server.stream("t", "s")["nextOffset"] for server in servers] == [3, 3, 3]
    assert_everywhere(cluster, "abc")


def test_offset_conflicts_are_the_same_through_every_server(cluster: Cluster, servers: Trio) -> None:
    servers[0].put_stream("t", "s")
    servers[1].append("t", "s", values("a"), 0, checkpoint="after a")
    for server in servers:
        for offset, code in ((0, "offset_already_exists"), (5, "offset_out_of_range")):
            error = refusal(partial(server.append, "t", "s", values("bc"), offset))
            assert (error.status, error.code) == (409, code)
            assert (error.details["expectedOffset"], error.details["checkpoint"]) == (1, "after a")
    assert_everywhere(cluster, "a")


def test_checkpoint_and_offset_outlive_the_owner(cluster: Cluster, servers: Trio) -> None:
    servers[0].put_stream("t", "s")
    servers[0].append("t", "s", values("a"), 0, checkpoint="after a")
    reply = servers[0].append("t", "s", values("bc"), 1, checkpoint="after c")
    cluster.server_at(reply.headers["eddyline-owner"]).kill()

    stream = RetryingClient(cluster.urls).stream("t", "s")
    assert (stream["nextOffset"], stream["checkpoint"]) == (3, "after c")


def test_unflushed_row_stays_hidden_through_takeover_and_conversion(cluster: Cluster, servers: Trio) -> None:
    servers[0].put_stream("t", "s", "buffered")
    owner = servers[1].append("t", "s", values("abc"), 0).headers["eddyline-owner"]
    assert_everywhere(cluster, "")
    servers[2].flush("t", "s", 0)
    cluster.server_at(owner).kill()
    assert_everywhere(cluster, "a")

    survivors = RetryingClient(cluster.urls)
    survivors.flush("t", "s", 1)
    survivors.flush("t", "s", 1)
    assert survivors.finalize("t", "s") == {"rows": 3}
    survivors.flush("t", "s", 1)
    assert_everywhere(cluster, "ab")
    survivors.optimize("t")
    assert_everywhere(cluster, "ab")


def test_pending_streams_of_two_servers_become_visible_together(cluster: Cluster, servers: Trio) -> None:
    owners = set()
    for stream in "ab":
        servers[0].put_stream("t", stream, "pending")
        owners.add(servers[0].append("t", stream, values(stream), 0).headers["eddyline-owner"])
    assert len(owners) == 2

    servers[1].finalize("t", "a")
    assert refusal(lambda: servers[2].commit("t", ["a", "b"])).code == "invalid_stream_state"
    assert_everywhere(cluster, "")
    servers[2].finalize("t", "b")
    for server in servers:
        assert server.commit("t", ["a", "b"]) == {"rows": 2}
        assert_everywhere(cluster, "ab")


def test_stream_of_a_dead_owner_expires_with_its_hidden_rows(cluster: Cluster, servers: Trio) -> None:
    servers[0].put_stream("t", "s", "buffered", ttl="5s")
    owner = servers[0].append("t", "s", values("ab"), 0).headers["eddyline-owner"]
    servers[0].flush("t", "s", 0)
    cluster.server_at(owner).kill()

    survivors = RetryingClient(cluster.urls)
    wait_until(lambda: survivors.stream("t", "s")["state"] == "expired", "the stream to expire")
    assert refusal(lambda: survivors.flush("t", "s", 1)).status == 409
    assert_everywhere(cluster, "a")


def test_new_column_is_writable_at_once_through_every_server(servers: Trio) -> None:
    servers[0].put_stream("t", "s")
    # First make every server, including the stream's owner, write with the old schema.
    for server in servers:
        server.append("t", None, values("a"))
    servers[0].append("t", "s", values("a"))

    servers[0].put_table("t", {"columns": [*SPEC["columns"], {"name": "note", "type": "string", "default": "n/a"}]})
    for server in reversed(servers):
        server.append("t", None, [{"v": "b", "note": "x"}])
        server.append("t", "s", [{"v": "b", "note": "x"}])

    sql, expected = "SELECT v, note FROM t ORDER BY v", [("a", "n/a")] * 4 + [("b", "x")] * 6
    assert [server.query(sql) for server in servers] == [expected] * 3
    servers[1].optimize("t")
    assert [server.query(sql) for server in servers] == [expected] * 3


def test_recreated_table_holds_only_new_rows_and_no_old_streams(cluster: Cluster, servers: Trio) -> None:
    servers[0].put_stream("t", "s")
    for server in servers:
        server.append("t", None, values("a"))
        server.append("t", "s", values("a"))
    assert_everywhere(cluster, "a" * 6)

    servers[0].drop_table("t")
    servers[0].put_table("t", SPEC)
    for server, letter in zip(reversed(servers), "xyz", strict=True):
        assert refusal(partial(server.append, "t", "s", values("b"))).code == "stream_not_found"
        server.append("t", None, values(letter))
        assert server.streams("t") == []
    assert_everywhere(cluster, "xyz")

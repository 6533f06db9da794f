"""A DELETE beside a writer that commits pending streams faster than they are converted."""

from harness.client import Client
from harness.cluster import PATIENT, STILL, Cluster
from harness.exchange import Reply, Request
from harness.numbered import SPEC, assert_holds, numbered
from harness.proxy import Forward, is_file_put, no_fault

MOST_COMMITS = 12


def test_delete_ends_while_commits_keep_coming(cluster: Cluster) -> None:
    cluster.flags |= STILL | PATIENT
    server = cluster.add_server(no_fault)
    client = Client(server.url)
    client.put_table("t", SPEC)
    client.append("t", None, numbered([0]))
    committed: list[int] = []

    def commit_during_each_conversion(request: Request, forward: Forward) -> Reply:
        if is_file_put(request) and len(committed) < MOST_COMMITS:
            key = len(committed) + 1
            client.put_stream("t", f"s{key}", "pending")
            client.append("t", f"s{key}", numbered([key]))
            client.finalize("t", f"s{key}")
            client.commit("t", [f"s{key}"])
            committed.append(key)
        return forward(request)

    cluster.proxies[server].fault = commit_during_each_conversion
    assert client.change("DELETE FROM t WHERE k = 0") == 1
    assert 0 < len(committed) < MOST_COMMITS, "the DELETE ended only when the commits did"
    assert_holds(client, committed)


def test_commit_that_is_half_converted_is_deleted_whole_or_not_at_all(cluster: Cluster) -> None:
    cluster.flags |= STILL | PATIENT
    server = cluster.add_server(no_fault)
    client = Client(server.url)
    client.put_table("t", SPEC)
    for stream, key in (("first", 1), ("second", 2), ("converted", 3)):
        client.put_stream("t", stream, "pending")
        client.append("t", stream, numbered([key]))
    client.finalize("t", "converted")
    client.optimize("t")
    client.append("t", None, numbered([0]))
    waiting = [("second", 12), ("first", 11)]

    def commit_during_conversion(request: Request, forward: Forward) -> Reply:
        if is_file_put(request) and waiting:
            stream, key = waiting.pop()
            client.append("t", stream, numbered([key]))
            client.finalize("t", stream)
            client.commit("t", [stream] if waiting else [stream, "converted"])
        return forward(request)

    cluster.proxies[server].fault = commit_during_conversion
    assert client.change("DELETE FROM t") == 3
    assert_holds(client, [2, 3, 12])

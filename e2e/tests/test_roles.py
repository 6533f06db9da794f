"""Query servers, a cluster's name, and what a node says of its own health."""

import time
from pathlib import Path

import pyarrow as pa
import pytest

from harness.client import Client, refusal
from harness.cluster import PATIENT, STILL, Cluster
from harness.distributed import ROW_GROUP_ROWS, SCANS, append_arrow, distributed_over
from harness.exchange import Reply, Request
from harness.node import Node, StartError
from harness.numbered import SPEC, assert_holds, numbered
from harness.proxy import Forward, no_fault, s3_error
from harness.waiting import wait_until

TOTAL = "SELECT count(DISTINCT k) FROM large SETTINGS min_rows_for_distributed_query = 1"


def add_query_server(cluster: Cluster) -> Client:
    server = cluster.add_query_server()
    for _ in range(2):
        cluster.wait_for_heartbeats()
    return Client(server.url)


@pytest.mark.parametrize("key", [{}, {"primaryKey": ["k"]}], ids=["plain", "one writer"])
def test_query_server_passes_every_write_on(cluster: Cluster, key: dict[str, list[str]]) -> None:
    cluster.flags |= STILL | PATIENT
    client = add_query_server(cluster)
    client.put_table("t", SPEC | key)
    assert "no stream server" in refusal(lambda: client.append("t", None, numbered([0]))).message

    cluster.start(servers=2, workers=0)
    for _ in range(2):
        cluster.wait_for_heartbeats()
    client.put_stream("t", "s")
    client.append("t", "s", numbered([0, 1]), offset=0)
    client.append("t", None, numbered([2]))
    client.execute("INSERT INTO t (k) VALUES (99)")
    assert client.change("DELETE FROM t WHERE k = 99") == 1
    client.put_stream("t", "p", "pending")
    client.append("t", "p", numbered([3]))
    client.finalize("t", "p")
    client.commit("t", ["p"])

    assert_holds(client, range(4))
    assert client.metric("eddyline_appended_rows_total") == 0


def test_tasks_go_to_query_servers_as_soon_as_there_is_one(cluster: Cluster) -> None:
    cluster.flags |= STILL | PATIENT
    cluster.start(servers=2, workers=0)
    server, rows = cluster.clients()[0], 2 * ROW_GROUP_ROWS
    server.put_table("large", {"columns": [{"name": "k", "type": "int64"}]})
    append_arrow(server, "large", pa.table({"k": range(rows)}))
    server.optimize("large")

    first = add_query_server(cluster)
    with distributed_over([first], server):
        assert server.column(TOTAL) == [rows]
    assert first.column(TOTAL) == [rows]
    second = add_query_server(cluster)
    for asked in (server, second):
        with distributed_over([first, second], asked):
            assert asked.column(TOTAL) == [rows]

    assert cluster.metric(SCANS, cluster.servers) == 0
    assert second.url in server.column("SELECT DISTINCT node FROM system.queries")


def test_node_refuses_the_catalog_of_another_cluster_until_that_is_gone(cluster: Cluster) -> None:
    cluster.flags |= {"--cluster-name": "first", "--server-timeout": "3s"}
    cluster.start(servers=2, workers=0)
    cluster.flags["--cluster-name"] = "second"
    with pytest.raises(StartError, match="in use by another cluster, first"):
        cluster.add_server()

    for server in cluster.servers:
        server.kill()
    time.sleep(3)
    assert Client(cluster.add_server().url).column("SELECT 1") == [1]


def test_health_names_a_refused_write_in_plain_words_and_costs_little(cluster: Cluster) -> None:
    def read_only(request: Request, forward: Forward) -> Reply:
        return s3_error(403, "AccessDenied") if request.method == "PUT" else forward(request)

    server = cluster.add_server(no_fault)
    client, proxy = Client(server.url), cluster.proxies[server]
    healthy = {"catalogError": None, "storeError": None, "tokensRevision": None}
    assert client.call("GET", "/v1/health") == healthy
    proxy.requests.clear()
    assert client.call("GET", "/v1/health") == healthy
    assert [request for request in proxy.requests if "eddyline." in request] == []

    proxy.fault = read_only
    refusal(lambda: client.put_table("t", SPEC))
    cause = client.call("GET", "/v1/health")["storeError"]
    assert cause.endswith("it answers 403 Forbidden: injected by the test (AccessDenied)")

    proxy.fault = no_fault
    wait_until(lambda: client.call("GET", "/v1/health") == healthy, "the node to recover")


def test_scratch_directory_is_one_nodes_own_and_is_emptied_at_start(binary: Path, tmp_path: Path) -> None:
    stale = tmp_path / "scratch" / "spill" / "left-by-a-crash"
    stale.parent.mkdir(parents=True)
    stale.touch()
    flags = ("--scratch-dir", str(tmp_path / "scratch"))
    with Node(binary, tmp_path / "first", *flags) as node:
        assert not stale.exists() and any(stale.parent.iterdir())
        assert not (node.data_dir / "spill").exists()
        with pytest.raises(StartError, match="--scratch-dir"):
            Node(binary, tmp_path / "second", *flags).start()

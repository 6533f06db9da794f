"""Queries that are distributed over the stream servers, and the evidence that they were."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa

from harness.client import Api, Client
from harness.cluster import PATIENT, STILL, Cluster
from harness.exchange import Request

ALONE = "SETTINGS use_distributed_queries = 0"
QUERIES = "eddyline_distributed_queries_total"
SCANS = "eddyline_distributed_scans_total"
ROWS = "eddyline_distributed_rows_total"
# The rows in a full row group. A distributed scan deals a file's row groups out to the servers in turn.
ROW_GROUP_ROWS = 65_536


def start_three_servers(cluster: Cluster, proxied: bool = False) -> None:
    """Starts three stream servers, and returns once each knows the others.

    With their flags, no server is ever taken for dead, and no file changes in the background.
    """
    cluster.flags |= STILL | PATIENT
    cluster.start(servers=3, workers=0, proxied=proxied)
    # A node refreshes its list of the others after each heartbeat, so the list is current by the second heartbeat.
    cluster.wait_for_heartbeats()
    cluster.wait_for_heartbeats()


def append_arrow(api: Api, table: str, rows: pa.Table) -> None:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema) as writer:
        writer.write_table(rows)
    headers = {"content-type": "application/vnd.apache.arrow.stream"}
    api.send(Request("POST", f"/v1/tables/{table}/rows", headers, sink.getvalue().to_pybytes()))


def outcomes(client: Client) -> tuple[float, float]:
    """How many queries this server has distributed, and how many of those failed."""
    return client.metric(QUERIES, outcome="started"), client.metric(QUERIES, outcome="failed")


@contextmanager
def distributed_over(clients: Sequence[Client], asked: Client, work: str = ROWS) -> Iterator[None]:
    """Asserts that `asked` distributes one query in the `with` block, and that the metric `work` rises on all servers.

    A right answer alone would not prove that, because a failed distributed query is run again on one server.
    """
    (started, failed), earlier = outcomes(asked), [client.metric(work) for client in clients]
    yield
    assert outcomes(asked) == (started + 1, failed), f"(started, failed) was {started, failed}, is {outcomes(asked)}"
    risen = [client.metric(work) - before for client, before in zip(clients, earlier, strict=True)]
    assert all(risen), f"{work} rose by {risen}"

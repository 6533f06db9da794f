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
# Servers take turns at the row groups of a file.
ROW_GROUP_ROWS = 65_536


def start_three_servers(cluster: Cluster, proxied: bool = False) -> None:
    """Returns once each knows the others. None ever counts as gone, and no file changes by itself."""
    cluster.flags |= STILL | PATIENT
    cluster.start(servers=3, workers=0, proxied=proxied)
    # A node lists the others after each heartbeat, and has done so by the next.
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
    """Within it, `asked` must distribute one query, and the metric `work` must rise on every server.

    A query that fails while it is distributed is run again on one server, so a right answer alone proves nothing.
    """
    (started, failed), earlier = outcomes(asked), [client.metric(work) for client in clients]
    yield
    assert outcomes(asked) == (started + 1, failed), f"(started, failed) was {started, failed}, is {outcomes(asked)}"
    risen = [client.metric(work) - before for client, before in zip(clients, earlier, strict=True)]
    assert all(risen), f"{work} rose by {risen}"

import time

import pyarrow as pa

from harness.distributed import ALONE, QUERIES, ROW_GROUP_ROWS, ROWS, append_arrow
from kubernetes.harness.connection import Connection
from kubernetes.harness.manifests import ID, table
from kubernetes.harness.namespace import Namespace, eventually
from kubernetes.harness.store import SERVERS, Store
from kubernetes.tests.scalable.conftest import POLL_SECONDS

# These ids fill two row groups, one for each server.
IDS = range(ROW_GROUP_ROWS + 5_000)
TOTALS = "SELECT id % 3 AS g, count(*) AS c, sum(id) AS s FROM spread GROUP BY g ORDER BY g"
STARTED = f'{QUERIES}{{outcome="started"}}'
FAILED = f'{QUERIES}{{outcome="failed"}}'
# How long the servers must report no load to count as idle. Load shows only in a server's next heartbeat, and then
# stays in the operator's average for three polls.
QUIET_SECONDS = 8 * POLL_SECONDS


def stays_idle(api: Connection) -> bool:
    end = time.monotonic() + QUIET_SECONDS
    while time.monotonic() < end:
        if any(node["bytesPerSecond"] for node in api.call("GET", "/v1/cluster")["nodes"]):
            return False
        time.sleep(POLL_SECONDS / 4)
    return True


def test_servers_spread_an_aggregate(namespace: Namespace, store: Store, api: Connection) -> None:
    # Cap the servers at two, so that appending the rows adds no server. The cap is lifted after the test, so the test
    # also waits below for the measured load to fall.
    store.change(streamServers={"maxReplicas": 2})
    store.wait_for_replicas(SERVERS, 2)
    namespace.apply(table("spread", columns=[ID], settings={"min_rows_for_distributed_query": 1_000}))
    namespace.wait_until_ready("table/spread")
    append_arrow(api, "spread", pa.table({"id": list(IDS)}))
    api.optimize("spread")
    eventually(lambda: stays_idle(api), "the measured load to fall")
    first, second = store.connect_to_each_server()
    expected = [(group, len(IDS[group::3]), sum(IDS[group::3])) for group in range(3)]

    eventually(lambda: "input_tasks=2" in first.explain(TOTALS), "one server to know just the other")
    before = [first.metrics(), second.metrics()]
    assert first.query(TOTALS) == first.query(f"{TOTALS} {ALONE}") == expected
    after = [first.metrics(), second.metrics()]

    # A query that fails while it is spread is run again on one server, so the answer alone proves nothing.
    assert [after[0][series] - before[0][series] for series in (STARTED, FAILED)] == [1, 0]
    scanned = [new[ROWS] - old[ROWS] for old, new in zip(before, after, strict=True)]
    assert all(scanned) and sum(scanned) == len(IDS), scanned

import pyarrow as pa

from harness.distributed import ROW_GROUP_ROWS, SCANS, append_arrow
from kubernetes.harness.connection import Connection
from kubernetes.harness.load import querying
from kubernetes.harness.manifests import ID
from kubernetes.harness.namespace import Namespace, eventually
from kubernetes.harness.store import QUERY_SERVERS, SERVERS, Store
from kubernetes.tests.scalable.conftest import WINDOW

ROWS = ROW_GROUP_ROWS + 5_000
HEAVY = "SELECT id % 3 AS g, count(DISTINCT id) FROM heavy GROUP BY g ORDER BY g"
ANSWERED = 'eddyline_requests_total{code="ok",operation="query"}'


def test_query_servers_go_up_and_down_with_load_while_stream_servers_run_no_task(
    namespace: Namespace, store: Store, api: Connection
) -> None:
    api.put_table("heavy", {"columns": [ID], "settings": {"min_rows_for_distributed_query": 1_000}})
    store.change(streamServers={"maxReplicas": 2}, queryServers={"maxReplicas": 2, "queriesPerReplica": 1, **WINDOW})
    append_arrow(api, "heavy", pa.table({"id": range(ROWS)}))
    api.optimize("heavy")
    store.wait_for_replicas(SERVERS, 2)
    store.wait_for_replicas(QUERY_SERVERS, 0)
    front, servers = Connection(namespace.get("service/main-query"), api.token), store.connect_to_each_server()
    eventually(front.answers, "the Service to lead to the stream servers")

    def work_of(pods: list[Connection]) -> list[tuple[float, float]]:
        return [(metrics[SCANS], metrics.get(ANSWERED, 0)) for metrics in (pod.metrics() for pod in pods)]

    with querying(front, lambda _: HEAVY, clients=3) as outcomes:
        store.wait_for_replicas(QUERY_SERVERS, 2)
        query_servers = store.connect_to_each_server(QUERY_SERVERS)
        eventually(lambda: all(all(work) for work in work_of(query_servers)), "both to get queries and tasks")
    assert set(outcomes) == {"ok"}
    assert any("queries run at once" in reason for reason in store.scaling_reasons())

    before = work_of(servers)
    expected = [(group, len(range(group, ROWS, 3))) for group in range(3)]
    assert [front.query(HEAVY) for _ in range(3)] == [expected] * 3
    assert work_of(servers) == before
    # Even a query that a stream server gets has its tasks run elsewhere.
    assert servers[0].query(HEAVY) == expected
    assert [scans for scans, _ in work_of(servers)] == [scans for scans, _ in before]

    store.wait_for_replicas(QUERY_SERVERS, 0)
    assert front.count("heavy") == ROWS
    store.change(queryServers=None)
    api.drop_table("heavy")

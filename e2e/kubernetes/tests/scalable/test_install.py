from kubernetes.harness.connection import Connection
from kubernetes.harness.manifests import rows, stream, table
from kubernetes.harness.namespace import Namespace, name_of
from kubernetes.harness.store import Store


def test_chart_with_a_catalog_and_a_store_serves_one_stream_from_every_pod(
    namespace: Namespace, store: Store, api: Connection
) -> None:
    namespace.apply(table("app-logs"), stream("checkout", table="app-logs"))
    namespace.wait_until_ready("stream/checkout")
    first, second = store.connect_to_each_server()

    for offset, connection in enumerate([api, first, second]):
        connection.append("app_logs", "checkout", rows(1, offset), offset)

    for connection in [api, first, second]:
        assert connection.column("SELECT id FROM app_logs ORDER BY id") == [0, 1, 2]
    assert namespace.all("pvc", "--selector=eddyline.dev/cluster=main") == []


def test_disruption_budget_lets_one_server_go_at_a_time(namespace: Namespace, store: Store) -> None:
    (budget,) = [item for item in namespace.all("pdb") if name_of(item).startswith(f"{store.name}-stream-server")]

    namespace.wait_for(
        f"pdb/{name_of(budget)}",
        lambda item: (item["status"]["currentHealthy"], item["status"]["disruptionsAllowed"]) == (2, 1),
        "to allow one disruption of two pods",
    )

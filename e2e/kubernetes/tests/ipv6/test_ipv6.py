from harness.sql_clients import connect
from kubernetes.harness.connection import Connection
from kubernetes.harness.manifests import rows, stream, table
from kubernetes.harness.namespace import Namespace
from kubernetes.harness.store import SERVERS, Store


def test_cluster_with_only_ipv6_forwards_appends_and_answers_both_protocols(
    namespace: Namespace, store: Store, api: Connection
) -> None:
    namespace.apply(table("t"), stream("s", table="t"))
    namespace.wait_until_ready("stream/s")
    store.wait_for_replicas(SERVERS, 2)
    servers = store.connect_to_each_server()
    assert all(":" in address["ip"] for pod in store.pods(SERVERS) for address in pod["status"]["podIPs"])

    for offset, server in enumerate(servers):
        server.append("t", "s", rows(1, offset), offset)

    with connect(f"postgresql://any:{api.token}@[{api.service_or_pod['spec']['clusterIP']}]/eddyline") as session:
        assert session.execute("SELECT count(*) FROM t").fetchall() == [(2,)]
    assert store.wait_for_settings()["podsInForce"] == 2

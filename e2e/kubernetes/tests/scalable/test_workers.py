import secrets

from kubernetes.harness.connection import Connection
from kubernetes.harness.manifests import BODY, ID, rows
from kubernetes.harness.namespace import Namespace, eventually
from kubernetes.harness.store import WORKERS, Store


def is_converted(api: Connection, table: str) -> bool:
    status = api.status(table)
    return bool(status["wosBytes"] == 0 and status["rosFiles"] > 0)


def test_backlog_scales_workers_from_zero_to_the_bound_and_back(
    namespace: Namespace, store: Store, api: Connection
) -> None:
    api.put_table("burst", {"columns": [ID, BODY]})
    store.wait_for_replicas(WORKERS, 0)
    earlier_reasons = set(store.scaling_reasons())

    # The bodies are random so that they compress badly, because the backlog is measured in compressed bytes.
    api.append("burst", None, [{"id": number, "body": secrets.token_hex(16 << 10)} for number in range(64)])

    namespace.wait_for(store.deployment(WORKERS), lambda item: item["spec"]["replicas"] == 2, "to reach its bound")
    assert any("backlog" in reason for reason in set(store.scaling_reasons()) - earlier_reasons)
    eventually(lambda: is_converted(api, "burst"), "the rows to be converted")
    store.wait_for_replicas(WORKERS, 0)
    assert api.count("burst") == 64


def test_single_row_is_converted_although_no_worker_runs(store: Store, api: Connection) -> None:
    api.put_table("trickle", {"columns": [ID, BODY]})
    store.wait_for_replicas(WORKERS, 0)

    api.append("trickle", None, rows(1))

    eventually(lambda: is_converted(api, "trickle"), "the row to be converted")
    assert api.count("trickle") == 1

import time

from harness.client import RetryingClient
from harness.workload import Workload
from kubernetes.harness.connection import Connection, on_loopback
from kubernetes.harness.manifests import BODY, ID, environment, stream, table
from kubernetes.harness.namespace import Namespace, Object, condition
from kubernetes.harness.store import SERVERS, Store
from kubernetes.tests.scalable.conftest import POLL_SECONDS, SPEC, WINDOW_SECONDS


def desired(item: Object) -> int:
    return int(item["status"]["streamServers"]["desired"])


def assert_only_retryable_faults(workload: Workload) -> None:
    assert set(workload.faults()) <= {"unavailable"}, workload.faults()


def test_declared_throughput_scales_servers_up_to_the_bound_and_back_under_writers(
    namespace: Namespace, store: Store, workload: Workload
) -> None:
    earlier_reasons = set(store.scaling_reasons())
    with workload:
        namespace.apply(
            table("declared"),
            stream("first", table="declared", throughput="150Ki"),
            stream("second", table="declared", throughput="100Ki"),
        )
        store.wait_for_replicas(SERVERS, 3)
        assert any("declare" in reason for reason in set(store.scaling_reasons()) - earlier_reasons)

        namespace.patch("stream/second", {"spec": {"throughput": "1Gi"}})
        store.wait_for_replicas(SERVERS, 4)
        workload.wait_for_progress()

        start = time.monotonic()
        namespace.delete("stream/first", "stream/second")
        namespace.wait_for(store.reference, lambda item: desired(item) < 4, "to scale down")
        # Allow two polls of slack. The scale-down window starts at the operator's last poll that found all four servers
        # needed, and that poll can be before `start`.
        assert time.monotonic() - start >= WINDOW_SECONDS - 2 * POLL_SECONDS
        store.wait_for_replicas(SERVERS, 2)
        workload.wait_for_progress()
    assert_only_retryable_faults(workload)


def test_measured_load_scales_servers_up_and_back_under_writers(
    namespace: Namespace, store: Store, api: Connection, workload: Workload
) -> None:
    store.change(streamServers={"maxReplicas": 3})
    earlier_reasons = set(store.scaling_reasons())
    api.put_table("heavy", {"columns": [ID, BODY]})
    acknowledged: list[int] = []

    with workload, on_loopback(api) as url:
        heavy_writer = RetryingClient(lambda: [url])

        def append_until_three_are_ready(item: Object) -> bool:
            number = len(acknowledged)
            heavy_writer.append("heavy", None, [{"id": number, "body": "x" * (1 << 20)}])
            acknowledged.append(number)
            return bool(item["status"]["streamServers"]["ready"] == 3)

        namespace.wait_for(store.reference, append_until_three_are_ready, "to follow the load")
        assert any("measured" in reason for reason in set(store.scaling_reasons()) - earlier_reasons)
        workload.wait_for_progress()

        store.wait_for_replicas(SERVERS, 2)
        workload.wait_for_progress()
    assert_only_retryable_faults(workload)
    assert api.column("SELECT DISTINCT id FROM heavy ORDER BY id") == acknowledged
    api.drop_table("heavy")


def test_rolling_the_servers_under_writers_loses_nothing(store: Store, workload: Workload) -> None:
    containers = store.server_containers()
    with workload:
        workload.wait_for_progress()
        store.change(env=SPEC["env"] + environment(garbage_grace="59s"))
        store.wait_for_rollout()
        workload.wait_for_progress()
    assert store.server_containers().keys().isdisjoint(containers)
    assert_only_retryable_faults(workload)


def test_external_scaling_leaves_the_replicas_alone(namespace: Namespace, store: Store) -> None:
    def replicas_after(**spec: object) -> int:
        store.change(**spec)
        namespace.wait_for(store.reference, condition, "to be reconciled")
        return int(namespace.get(store.deployment(SERVERS))["spec"]["replicas"])

    assert replicas_after(streamServers={"scaling": "External"}) == 2

    namespace.kubectl("scale", store.deployment(SERVERS), "--replicas=3")
    assert replicas_after(streamServers={"maxReplicas": 2}) == 3
    store.wait_for_replicas(SERVERS, 3)

    assert replicas_after(streamServers={"scaling": "Operator"}) == 2

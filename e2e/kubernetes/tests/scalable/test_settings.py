import time
from collections.abc import Callable

from kubernetes.harness.connection import Connection
from kubernetes.harness.manifests import PAUSED, rows, table
from kubernetes.harness.namespace import Namespace, eventually, name_of
from kubernetes.harness.store import SERVERS, Store

GATE = "query_plan_max_limit_for_lazy_materialization"
FLIP_SECONDS = 15


def create_table(namespace: Namespace, api: Connection, name: str) -> None:
    namespace.apply(table(name))
    namespace.wait_until_ready(f"table/{name}")
    api.append(name, None, rows(200))


def is_lazy(server: Connection, name: str) -> bool:
    return "Lazily read columns: body" in server.explain(f"SELECT * FROM {name} ORDER BY id LIMIT 100")


def flip(store: Store, name: str, change: Callable[[], None], *, to_lazy: bool) -> None:
    servers = store.connect_to_each_server()
    assert [is_lazy(server, name) for server in servers] == [not to_lazy] * 2
    start = time.monotonic()
    change()
    eventually(lambda: all(is_lazy(server, name) == to_lazy for server in servers), "the plan to change on every pod")
    seconds = time.monotonic() - start
    print(f"{name} became {'lazy' if to_lazy else 'eager'} on every pod after {seconds:.1f} s")
    assert seconds <= FLIP_SECONDS


def test_gate_of_the_cluster_flips_every_pod_without_a_restart(
    namespace: Namespace, store: Store, api: Connection
) -> None:
    create_table(namespace, api, "plain")
    containers = store.server_containers()
    old_revision = store.wait_for_settings()["revision"]

    flip(store, "plain", lambda: store.change(settings={GATE: 10}), to_lazy=False)

    settings = store.wait_for_settings()
    assert settings["revision"] != old_revision
    assert (settings["pods"], settings["podsInForce"]) == (2, 2)
    for server in store.connect_to_each_server():
        assert server.call("GET", "/v1/settings")["revision"] == settings["revision"]
    flip(store, "plain", lambda: store.change(settings=None), to_lazy=True)
    assert store.server_containers() == containers


def test_gate_of_a_table_flips_every_pod_for_that_table_only(
    namespace: Namespace, store: Store, api: Connection
) -> None:
    create_table(namespace, api, "gated")
    create_table(namespace, api, "bystander")
    containers = store.server_containers()

    flip(store, "gated", lambda: namespace.apply(table("gated", settings={GATE: 10})), to_lazy=False)

    assert is_lazy(api, "bystander")
    flip(store, "gated", lambda: namespace.apply(table("gated")), to_lazy=True)
    assert store.server_containers() == containers


def test_node_keeps_its_settings_when_the_new_ones_are_invalid(namespace: Namespace, store: Store) -> None:
    store.change(settings={GATE: 10})
    store.wait_for_settings()
    servers = store.connect_to_each_server()
    (config,) = [item for item in namespace.all("configmaps") if GATE in str(item.get("data"))]
    (file,) = config["data"]
    reference = f"configmap/{name_of(config)}"

    # The API server refuses invalid settings in a cluster's spec.
    # So pause the operator, and edit the ConfigMap directly.
    namespace.kubectl("annotate", store.reference, f"{PAUSED}=true")
    try:
        namespace.wait_until_not_ready(store.reference, "Paused")
        namespace.patch(reference, {"data": {file: f"settings: {{{GATE}: many}}"}})
        # A kubelet refreshes a pod's volumes at once when the pod changes, and otherwise only once a minute.
        namespace.kubectl("annotate", "pods", f"--selector={store.selector(SERVERS)}", "e2e.eddyline.dev/refresh=1")
        eventually(lambda: all("error" in server.call("GET", "/v1/settings") for server in servers), "a complaint")
        for server in servers:
            assert server.call("GET", "/v1/settings")["settings"][GATE] == 10
            assert server.metrics()["eddyline_invalid_config_files"] == 1
    finally:
        namespace.kubectl("annotate", store.reference, f"{PAUSED}-")

    eventually(
        lambda: not any("error" in server.call("GET", "/v1/settings") for server in servers), "the repair", FLIP_SECONDS
    )

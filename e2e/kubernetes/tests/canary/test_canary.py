"""New settings go to a share of the queries first, and the operator promotes them or rolls them back."""

from typing import Any

from kubernetes.harness.connection import Connection
from kubernetes.harness.load import querying
from kubernetes.harness.namespace import Namespace, Object, condition, eventually
from kubernetes.harness.release import OPERATOR_PODS
from kubernetes.harness.store import Store

LAZY = "query_plan_optimize_lazy_materialization"


def dashboard(number: int) -> str:
    """Two shapes of query, with changing constants."""
    if number % 2:
        return (
            f"SELECT id % 1000 AS bucket, count(*) FROM wide WHERE id > {number % 100} GROUP BY 1 ORDER BY 2, 1 LIMIT 3"
        )
    return f"SELECT * FROM wide ORDER BY score + {number} LIMIT 3"


def setting(api: Connection, name: str) -> Any:
    return api.call("GET", "/v1/settings")["settings"][name]


def wait_for_rollback(store: Store, api: Connection) -> Object:
    """Returns the canary's status, once the pod has dropped it."""
    item = store.wait_for_condition("SettingsInForce", "RolledBack")
    assert (condition(item)["status"], condition(item, "SettingsInForce")["status"]) == ("True", "False")
    status = item["status"]["settings"]
    assert (status["stable"], status["canary"]["phase"]) == ({}, "RolledBack")
    eventually(lambda: api.call("GET", "/v1/settings")["revision"] == status["revision"], "the pod to follow")
    assert any(status["canary"]["verdict"] in event for event in store.namespace.events(store.name, "RolledBack"))
    return dict(status["canary"])


def restart_operator(namespace: Namespace) -> None:
    namespace.delete("pods", f"--selector={OPERATOR_PODS}")


def test_turning_lazy_materialization_off_is_rolled_back_for_its_latency(store: Store, api: Connection) -> None:
    with querying(api, dashboard) as outcomes:
        store.change(settings={LAZY: False})
        canary = wait_for_rollback(store, api)

    print(canary["verdict"])
    assert canary["slowdown"] > 1.5 and "times as long" in canary["verdict"]
    assert set(outcomes) == {"ok"}
    assert setting(api, LAZY) is True


def test_max_memory_usage_of_1_is_rolled_back_for_its_errors_and_stays_so_after_a_restart(
    namespace: Namespace, store: Store, api: Connection
) -> None:
    with querying(api, dashboard):
        store.change(settings={"max_memory_usage": 1})
        canary = wait_for_rollback(store, api)
    assert canary["canaryErrors"] > 0 and canary["stableErrors"] == 0 and "failed" in canary["verdict"]

    restart_operator(namespace)
    store.change(settingsRollout={"maxSlowdown": 1.6})

    assert wait_for_rollback(store, api) == canary
    for number in range(20):
        api.query(dashboard(number))


def test_harmless_change_waits_for_queries_outlasts_the_operator_and_is_promoted(
    namespace: Namespace, store: Store, api: Connection
) -> None:
    store.change(settings={"max_execution_time": 200})
    waiting = store.wait_for_condition("SettingsInForce", "TooFewQueries")["status"]["settings"]["canary"]
    assert (waiting["phase"], setting(api, "max_execution_time")) == ("Running", 300)

    with querying(api, dashboard) as outcomes:
        restart_operator(namespace)
        status = store.wait_for_settings()

    canary = status["canary"]
    assert (canary["phase"], canary["startedAt"]) == ("Promoted", waiting["startedAt"])
    assert canary["comparedQueries"] >= 20 and canary["revision"] == status["revision"]
    assert (set(outcomes), setting(api, "max_execution_time")) == ({"ok"}, 200)
    for step in ("CanaryStarted", "TooFewQueries", "Promoted"):
        assert any(canary["revision"] in event for event in namespace.events(store.name, step)), step

import re
import time
from collections import Counter
from datetime import datetime, timedelta

import pytest

from kubernetes.harness.connection import Connection, parse_metrics
from kubernetes.harness.manifests import BODY, ID, cluster, rows, stream, table
from kubernetes.harness.namespace import Namespace, Object, eventually, kubectl, name_of
from kubernetes.harness.release import LEASE, OPERATOR_PODS, Release
from kubernetes.harness.store import SERVERS, Store
from kubernetes.harness.surroundings import CommandError

FIGURES_INTERVAL_SECONDS = 15
MANAGED = "eddyline,deployments,services,configmaps,secrets,serviceaccounts,pvc,pdb,pods"
MANAGED_RESOURCES = {"configmaps", "secrets", "services", "serviceaccounts", "persistentvolumeclaims"}
MANAGED_RESOURCES |= {"deployments", "poddisruptionbudgets", "pods", "cronjobs", "jobs"}


def test_malformed_resources_do_not_hold_up_the_others(namespace: Namespace, api: Connection) -> None:
    # The API server accepts all of these.
    malformed = {
        "table/open-type": table("open-type", columns=[{"name": "id", "type": "list<int64"}]),
        "table/unknown-column": table("unknown-column", indexes=[{"column": "missing", "type": "bloom"}]),
        "table/bad-default": table("bad-default", columns=[ID | {"default": "not a number"}]),
        "stream/endless": stream("endless", table="healthy", throughput="99999999999999999999Gi"),
    }
    no_secrets = cluster(
        "no-secrets",
        catalog={"secretRef": {"name": "missing", "key": "url"}},
        store={"url": "s3://bucket/prefix", "secretRef": {"name": "missing"}},
    )
    namespace.apply(*malformed.values(), no_secrets)

    namespace.apply(table("healthy"), stream("healthy", table="healthy"))

    namespace.wait_until_ready("stream/healthy")
    api.append("healthy", "healthy", rows(1))
    for reference in malformed:
        assert namespace.wait_until_not_ready(reference, "Invalid")
    namespace.delete(*malformed, "eddylinecluster/no-secrets", "--cascade=foreground")


def test_deleted_object_is_put_back(namespace: Namespace, store: Store) -> None:
    namespace.delete("service/main")

    eventually(lambda: namespace.exists("service/main"), "the Service to return")
    assert store.connect().column("SELECT 1") == [1]


def test_restarting_the_operator_and_changing_a_setting_restarts_no_node(
    release: Release, namespace: Namespace, store: Store, api: Connection
) -> None:
    containers = store.server_containers()
    generation = namespace.get(store.deployment(SERVERS))["metadata"]["generation"]
    token = store.admin_token()

    namespace.kubectl("scale", "deployments", f"--selector={OPERATOR_PODS}", "--replicas=0")
    try:
        eventually(lambda: not namespace.all("pods", f"--selector={OPERATOR_PODS}"), "the operator to stop")
        api.put_table("unattended", {"columns": [ID, BODY]})
        api.append("unattended", None, rows(2))
        assert api.count("unattended") == 2
        store.change(settings={"max_execution_time": 77})
    finally:
        namespace.kubectl("scale", "deployments", f"--selector={OPERATOR_PODS}", "--replicas=1")

    eventually(lambda: api.call("GET", "/v1/settings")["settings"]["max_execution_time"] == 77, "the new setting")
    store.wait_for_settings()
    eventually(release.operators, "the operator to be ready")
    assert store.server_containers() == containers
    assert namespace.get(store.deployment(SERVERS))["metadata"]["generation"] == generation
    assert store.admin_token() == token


@pytest.mark.parametrize(
    "action",
    ["create clusterrolebindings", "create pods", "create pods --subresource=exec", "delete pvc", "get nodes"],
)
def test_operator_lacks_rights_that_it_does_not_need(release: Release, namespace: Namespace, action: str) -> None:
    account = f"--as=system:serviceaccount:{namespace.name}:{release.operators()[0]['spec']['serviceAccountName']}"
    assert namespace.kubectl("auth", "can-i", account, "watch", "tables.eddyline.dev") == "yes\n"
    with pytest.raises(CommandError, match=r"(?m)^no$"):
        namespace.kubectl("auth", "can-i", account, *action.split())


def test_left_alone_the_operator_writes_only_its_lease_and_rate_limited_figures(
    namespace: Namespace, store: Store, api: Connection
) -> None:
    namespace.apply(
        table("busy"), table("quiet"), stream("quiet", table="quiet"), table("stuck", columns=[ID, ID | {"name": "ID"}])
    )
    namespace.wait_until_ready("table/busy")
    namespace.wait_until_ready("stream/quiet")
    namespace.wait_until_not_ready("table/stuck", "Invalid")
    # Delete other tests' tables and streams, because the operator may still be updating the figures in their status.
    others = [item for item in namespace.all("tables,streams") if name_of(item) not in {"busy", "quiet", "stuck"}]
    if others:
        namespace.delete(*(f"{item['kind']}/{name_of(item)}" for item in others))
    store.wait_for_settings()
    versions, events, writes, start = versions_in(namespace), events_in(namespace), writes_so_far(), time.monotonic()

    until = renewed_at(namespace.get(LEASE)) + timedelta(seconds=FIGURES_INTERVAL_SECONDS + 5)

    def append_until_the_lease_is_renewed(lease: Object) -> bool:
        api.append("busy", None, rows(1))
        return renewed_at(lease) >= until

    namespace.wait_for(LEASE, append_until_the_lease_is_renewed, "to be renewed past one interval of the figures")

    writes = writes_so_far() - writes
    assert 1 <= writes.pop("tables/status", 0) <= 1 + (time.monotonic() - start) // FIGURES_INTERVAL_SECONDS
    assert not writes
    assert {name for name, _ in versions_in(namespace).items() ^ versions.items()} == {"Table/busy"}
    assert events_in(namespace) == events


def renewed_at(lease: Object) -> datetime:
    return datetime.fromisoformat(lease["spec"]["renewTime"])


def versions_in(namespace: Namespace) -> dict[str, str]:
    return {f"{item['kind']}/{name_of(item)}": item["metadata"]["resourceVersion"] for item in namespace.all(MANAGED)}


def events_in(namespace: Namespace) -> set[str]:
    events = namespace.all("events", "--field-selector=involvedObject.apiVersion=eddyline.dev/v1alpha1")
    return {f"{event['metadata']['resourceVersion']} {event['message']}" for event in events}


def writes_so_far() -> Counter[str]:
    """Returns the API server's count of writes to each kind of resource that the operator manages.

    Unlike resource versions, this count includes writes that change nothing.
    """
    writes: Counter[str] = Counter()
    for series, count in parse_metrics(kubectl("get", "--raw=/metrics")).items():
        if not series.startswith("apiserver_request_total{"):
            continue
        labels = dict(re.findall(r'(\w+)="([^"]*)"', series))
        is_ours = labels["group"] == "eddyline.dev" or (
            labels["resource"] in MANAGED_RESOURCES and not labels["subresource"]
        )
        if is_ours and labels["verb"] in {"APPLY", "PATCH", "POST", "PUT", "DELETE"}:
            writes[f"{labels['resource']}/{labels['subresource']}"] += int(count)
    return writes

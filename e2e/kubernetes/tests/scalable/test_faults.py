"""What is wrong shows in a cluster's status, and holds up nothing else."""

import json
import secrets
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from urllib.parse import urlsplit

from harness.relay import Relay
from harness.services import free_port
from harness.waiting import wait_until
from kubernetes.harness.connection import NODE_PORT, Connection
from kubernetes.harness.manifests import BODY, ID, rows
from kubernetes.harness.namespace import Namespace, condition, eventually, kubectl
from kubernetes.harness.release import Release
from kubernetes.harness.store import SERVERS, Store, empty_catalog_and_store, new_store
from kubernetes.harness.surroundings import given
from kubernetes.tests.scalable.conftest import SMALL, SPEC

RATIO = "min_filtered_ratio_for_lazy_final"


@contextmanager
def ratio_unchecked() -> Iterator[None]:
    """Makes the CRD accept any ratio, as the last release's did."""
    path = f"/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/settings/properties/{RATIO}/maximum"

    def set_maximum(value: int) -> None:
        patch = json.dumps([{"op": "replace", "path": path, "value": value}])
        kubectl("patch", "crd/eddylineclusters.eddyline.dev", "--field-manager=helm", "--type=json", f"--patch={patch}")

    set_maximum(1_000)
    try:
        yield
    finally:
        set_maximum(1)


def test_invalid_setting_and_pod_template_stop_neither_revocation_nor_scaling(
    release: Release, namespace: Namespace, store: Store, api: Connection
) -> None:
    store.change(settings={RATIO: 0.25}, tokens=[{"name": "leaked", "rights": "read"}])
    store.wait_for_settings()
    leaked = [
        replace(it, token=namespace.secret("main-token-leaked", "token")) for it in store.connect_to_each_server()
    ]
    eventually(lambda: all(it.is_known() for it in leaked), "the token to reach the pods")
    containers = store.server_containers()
    try:
        with ratio_unchecked():
            eventually(lambda: namespace.accepts(store.reference, {"spec": {"settings": {RATIO: 7}}}), "the lax CRD")
        store.change(tokens=None, streamServers={"minReplicas": 3}, resources={"limits": {"memory": "plenty"}})

        eventually(lambda: not any(it.is_known() for it in leaked), "the token to be revoked")
        store.wait_for_replicas(SERVERS, 3)
        message = namespace.wait_until_not_ready(store.reference, "Invalid")
        assert RATIO in message and "quantities" in message
        assert containers.items() <= store.server_containers().items()
        assert [it.call("GET", "/v1/settings")["settings"][RATIO] for it in store.connect_to_each_server()] == [
            0.25
        ] * 3
        series = f'{{cluster_namespace="{namespace.name}",kind="EddylineCluster",reason="Invalid"}}'
        assert release.operator_metrics()[f"eddyline_operator_unready_resources{series}"] == 1
    finally:
        store.change(settings=None, resources=SPEC["resources"] | {"limits": None})
    namespace.wait_until_ready(store.reference)


def test_rotated_token_overlaps_with_the_old_one_until_every_pod_has_it(namespace: Namespace, store: Store) -> None:
    old, new = secrets.token_hex(16), secrets.token_hex(16)
    namespace.put_secret("rotated", {"token": old})
    store.change(tokens=[{"name": "rotated", "rights": "read", "secretRef": {"name": "rotated", "key": "token"}}])
    servers = store.connect_to_each_server()

    def accepted(token: str) -> list[bool]:
        return [replace(server, token=token).is_known() for server in servers]

    eventually(lambda: all(accepted(old)), "the token to reach the pods")
    overlaps = []

    def is_rotated() -> bool:
        # In this order, a pod that has dropped the old token proves that all had the new one by then.
        has_new_at_first, has_old, has_new = accepted(new), accepted(old), accepted(new)
        assert all(has_old) or all(has_new)
        overlaps.append(any(has_new_at_first) and all(has_old))
        return not any(has_old)

    namespace.put_secret("rotated", {"token": new})
    wait_until(is_rotated, "the old token to be dropped")
    assert any(overlaps)

    # The operator's own token is rotated likewise.
    old = store.admin_token()
    namespace.delete("secret/main-admin")
    store.change(tokens=None)
    eventually(lambda: not any(accepted(old)) and not any(accepted(new)), "the old tokens to be dropped")
    assert all(accepted(store.admin_token()))
    store.wait_for_settings()


def test_second_cluster_on_a_catalog_is_a_conflict(namespace: Namespace, store: Store, api: Connection) -> None:
    spec = namespace.get(store.reference)["spec"]
    with new_store(namespace, "second", catalog=spec["catalog"], store=spec["store"], **SMALL) as second:
        assert f"{namespace.name}/main" in namespace.wait_until_not_ready(second.reference, "Conflict")

        assert condition(namespace.get(store.reference))["status"] == "True"
        assert sum(node["takesStreams"] for node in api.call("GET", "/v1/cluster")["nodes"]) == 2


class Link:
    """The pods' way to a service, through this process."""

    def __init__(self, own_address: str, url: str) -> None:
        self._target, self._address, self._open = urlsplit(url), (own_address, free_port()), ExitStack()
        self.url = url.replace(f"{self._target.hostname}:{self._target.port}", "{}:{}".format(*self._address))

    def restore(self) -> None:
        self._open.enter_context(Relay(self._address, int(self._target.port or 0), str(self._target.hostname)))

    def cut(self) -> None:
        self._open.close()


def test_cluster_is_not_ready_while_postgresql_or_the_bucket_is_down(namespace: Namespace, store: Store) -> None:
    with socket.create_connection((store.pods(SERVERS)[0]["status"]["podIP"], NODE_PORT)) as probe:
        links = {
            name: Link(probe.getsockname()[0], given(it))
            for name, it in (("Catalog", "POSTGRES"), ("Store", "S3_ENDPOINT"))
        }
    spec = empty_catalog_and_store(namespace, links["Catalog"].url, links["Store"].url)
    with ExitStack() as cleanup:
        for link in links.values():
            link.restore()
            cleanup.callback(link.cut)
        cut_off = cleanup.enter_context(new_store(namespace, "cut-off", **spec, **SMALL))
        api = cut_off.connect()
        api.put_table("t", {"columns": [ID, BODY]})

        # No request goes to the cluster meanwhile, so it has to notice by itself.
        for name, other in (("Store", "Catalog"), ("Catalog", "Store")):
            links[name].cut()
            item = cut_off.wait_for_condition(f"{name}Available", f"{name}Unavailable")
            assert (condition(item)["reason"], condition(item, f"{other}Available")["status"]) == (
                f"{name}Unavailable",
                "True",
            )
            assert f"the {name.lower()} is unavailable" in condition(item)["message"]
            warnings = f"--field-selector=type=Warning,involvedObject.name=cut-off,reason={name}Unavailable"
            eventually(partial(namespace.all, "events", warnings), "a warning")

            links[name].restore()
            namespace.wait_until_ready(cut_off.reference)
        api.append("t", None, rows(1))
        assert api.count("t") == 1

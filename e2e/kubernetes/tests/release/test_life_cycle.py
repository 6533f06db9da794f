from kubernetes.harness.manifests import rows, stream, table
from kubernetes.harness.namespace import Namespace, eventually, kubectl, name_of
from kubernetes.harness.release import LEASE, Release
from kubernetes.harness.store import SERVERS, Store
from kubernetes.harness.surroundings import STEP_SECONDS

CRDS = [f"crd/{plural}.eddyline.dev" for plural in ["eddylineclusters", "tables", "streams"]]


def apply_resources_with_finalizers(namespace: Namespace) -> None:
    namespace.apply(table("notes", deletionPolicy="Delete"), stream("feed", table="notes", deletionPolicy="Finalize"))
    for reference in ["table/notes", "stream/feed"]:
        assert namespace.wait_until_ready(reference)["metadata"]["finalizers"]


def test_data_survives_upgrade_rollback_uninstall_and_a_new_install(
    release: Release, namespace: Namespace, store: Store
) -> None:
    apply_resources_with_finalizers(namespace)
    store.connect().append("notes", "feed", rows(3), offset=0)
    token = store.admin_token()
    crds = [namespace.get(crd)["metadata"]["uid"] for crd in CRDS]

    def append_after_rollout(offset: int) -> None:
        store.wait_for_rollout()
        namespace.wait_until_ready("stream/feed")
        api = store.connect()
        assert api.count("notes") == offset
        api.append("notes", "feed", rows(3, offset), offset)

    # Make one CRD look as if an older chart had installed it. The upgrade must bring it up to date.
    versions = namespace.get(CRDS[1])["spec"]["versions"]
    namespace.patch(CRDS[1], {"spec": {"versions": [versions[0] | {"additionalPrinterColumns": []}]}})
    containers = store.server_containers()
    release.upgrade({"cluster": {"spec": {"env": [{"name": "EDDYLINE_FRAGMENT_AGE", "value": "1s"}]}}})
    append_after_rollout(3)
    assert store.server_containers().keys().isdisjoint(containers)
    assert namespace.get(CRDS[1])["spec"]["versions"] == versions

    release.helm("rollback", "1")
    append_after_rollout(6)
    assert not namespace.get(store.reference)["spec"].get("env")

    release.uninstall()
    eventually(lambda: not namespace.all("pods"), "the pods to go")
    assert [namespace.get(crd)["metadata"]["uid"] for crd in CRDS] == crds
    assert namespace.exists("table/notes")

    release.install({})
    append_after_rollout(9)
    assert store.admin_token() == token
    namespace.wait_for("table/notes", lambda item: item["status"]["rows"] >= 9, "to show the old rows")

    release.uninstall()
    eventually(lambda: not namespace.all("pods"), "the pods to go")
    namespace.remove()


def test_drain_and_loss_of_the_leader_are_survived_and_the_namespace_can_be_deleted(
    release: Release, namespace: Namespace, store: Store
) -> None:
    apply_resources_with_finalizers(namespace)
    store.connect().append("notes", "feed", rows(3))

    (pod,) = store.pods(SERVERS)
    node = pod["spec"]["nodeName"]
    try:
        selector = "--pod-selector=app.kubernetes.io/name=eddyline"
        kubectl("drain", node, selector, "--delete-emptydir-data", f"--timeout={STEP_SECONDS}s")
    finally:
        kubectl("uncordon", node)
    assert not namespace.exists(f"pod/{name_of(pod)}")
    store.wait_for_rollout()
    assert store.connect().count("notes") == 3

    release.upgrade({"operator": {"replicas": 2}})
    eventually(lambda: len(release.operators()) == 2, "a second operator")
    names = {name_of(pod) for pod in release.operators()}
    lease = namespace.wait_for(LEASE, lambda lease: lease["spec"]["holderIdentity"] in names, "to have a holder")
    leader = lease["spec"]["holderIdentity"]
    namespace.delete(f"pod/{leader}")
    namespace.apply(table("later"))
    namespace.wait_until_ready("table/later")
    assert namespace.get(LEASE)["spec"]["holderIdentity"] != leader

    # The deletion must finish even though it also removes the operator, which runs in this namespace.
    namespace.remove()

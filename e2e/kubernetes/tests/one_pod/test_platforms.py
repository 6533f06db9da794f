"""What Argo CD, OpenShift, Istio and cloud identities need of the objects. None of them runs here."""

from kubernetes.harness.connection import Connection
from kubernetes.harness.manifests import BODY, ID, rows
from kubernetes.harness.namespace import Namespace, name_of
from kubernetes.harness.store import SERVERS, Store, new_store
from kubernetes.harness.surroundings import given

INSTANCE = "app.kubernetes.io/instance"
KEPT = {"argocd.argoproj.io/sync-options": "Prune=false,Delete=false"}
ASSIGNED_ID = 1_000_680_000


def test_argo_cd_finds_neither_the_volume_nor_the_tokens_to_prune(namespace: Namespace) -> None:
    # This is how the last release left a generated token.
    namespace.patch("secret/main-admin", {"metadata": {"labels": {INSTANCE: "main"}, "annotations": None}})
    namespace.wait_for("secret/main-admin", lambda item: item["metadata"]["annotations"], "to be protected again")

    # Argo CD prunes the objects that have its application's name in this label, and no owner.
    tracked = namespace.all("all,pvc,secrets,configmaps,serviceaccounts", f"--selector={INSTANCE}=main")
    assert tracked
    assert [name_of(item) for item in tracked if not item["metadata"].get("ownerReferences")] == []
    for reference in ("pvc/main-data", "secret/main-admin"):
        assert KEPT.items() <= namespace.get(reference)["metadata"]["annotations"].items()


def test_istio_is_told_to_pass_the_ports_through(namespace: Namespace) -> None:
    ports = [port for name in ("main", "main-nodes") for port in namespace.get(f"service/{name}")["spec"]["ports"]]
    assert [(port["name"], port["appProtocol"]) for port in ports] == [
        (it, "tcp") for it in ("http", "postgres", "http")
    ]


def test_spill_is_bounded_and_stays_off_the_data_volume(store: Store, api: Connection) -> None:
    (pod,) = store.pods(SERVERS)
    (container,) = pod["spec"]["containers"]
    flags = {variable["name"]: variable.get("value") for variable in container["env"]}
    (mount,) = [it for it in container["volumeMounts"] if flags["EDDYLINE_SCRATCH_DIR"].startswith(it["mountPath"])]
    (volume,) = [it for it in pod["spec"]["volumes"] if it["name"] == mount["name"]]

    assert volume["emptyDir"] == {"sizeLimit": "40Gi"}
    assert int(flags["EDDYLINE_SPILL_BYTES"]) + int(flags["EDDYLINE_DISK_CACHE_BYTES"]) < 40 << 30


def test_openshift_ids_a_pod_identity_and_a_sidecar_can_be_set(namespace: Namespace) -> None:
    mounts = [{"name": "shared", "mountPath": "/shared"}]
    sidecar = {
        "name": "beside",
        "image": given("IMAGE"),
        "args": ["serve", "--listen=127.0.0.1:9000", "--data-dir=/shared/data"],
        "volumeMounts": mounts,
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    template = {
        "labels": {"azure.workload.identity/use": "true", "eddyline.dev/cluster": "another"},
        "annotations": {"example.com/team": "data"},
        "securityContext": {"runAsUser": ASSIGNED_ID, "fsGroup": ASSIGNED_ID},
        "volumes": [{"name": "shared", "emptyDir": {}}],
        "volumeMounts": mounts,
        "sidecars": [sidecar],
    }
    service = {"type": "NodePort", "annotations": {"example.com/balancer": "internal"}}
    with new_store(namespace, "custom", podTemplate=template, service=service) as store:
        api = store.connect()
        api.put_table("t", {"columns": [ID, BODY]})
        api.append("t", None, rows(2))
        assert api.count("t") == 2

        (pod,) = store.pods(SERVERS)
        assert pod["metadata"]["labels"]["azure.workload.identity/use"] == "true"
        assert pod["metadata"]["annotations"]["example.com/team"] == "data"
        assert [pod["spec"]["securityContext"].get(key) for key in ("runAsUser", "runAsGroup")] == [ASSIGNED_ID, None]
        in_pod = ("exec", name_of(pod), "--container=eddyline", "--", "eddyline")
        namespace.kubectl(*in_pod, "backup", "/shared/copy", "--url=http://127.0.0.1:9000")
        assert api.service_or_pod["spec"]["type"] == "NodePort"
        assert api.service_or_pod["metadata"]["annotations"] == service["annotations"]

"""The chart as GitOps tools and `helm template` apply it, without Helm's hooks."""

from kubernetes.harness.manifests import BODY, ID, environment, rows
from kubernetes.harness.namespace import name_of, new_namespace
from kubernetes.harness.release import Release
from kubernetes.harness.store import SERVERS
from kubernetes.harness.surroundings import CHART, STEP_SECONDS

NETWORK = {"ingress": {"enabled": True, "host": "eddyline.example"}, "networkPolicy": {"enabled": True}}


def test_helm_template_and_kubectl_apply_install_and_upgrade() -> None:
    with new_namespace("rendered") as namespace:
        release = Release(namespace)
        store, installed = release.store, release.render({})
        changed = {
            "operator": {"podLabels": {"team": "data"}},
            "cluster": {"spec": {"env": environment(idle_after="9s")}},
        }
        upgraded = release.render(changed | NETWORK)
        namespace.kubectl(
            "apply", "--server-side", "--force-conflicts", "--field-manager=helm", f"--filename={CHART / 'crds'}"
        )
        try:
            for _ in range(2):
                namespace.apply(*installed)
            api = store.connect()
            api.put_table("t", {"columns": [ID, BODY]})
            api.append("t", None, rows(3))
            (pod,) = store.pods(SERVERS)

            namespace.apply(*upgraded)

            namespace.kubectl("wait", "jobs", "--all", "--for=condition=Complete", f"--timeout={STEP_SECONDS}s")
            store.wait_for_rollout()
            assert store.connect().count("t") == 3
            assert name_of(pod) not in map(name_of, store.pods(SERVERS))
            assert len(namespace.all("ingresses,networkpolicies")) == 2
            namespace.kubectl("rollout", "status", "deployment/eddyline-operator")
            assert [it["metadata"]["labels"]["team"] for it in release.operators()] == ["data"]
        finally:
            global_objects = [f"{it['kind']}/{name_of(it)}" for it in upgraded if it["kind"].startswith("ClusterRole")]
            namespace.delete("deployment/eddyline-operator", *global_objects, "--ignore-not-found")

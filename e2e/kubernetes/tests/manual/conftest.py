import json
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import pytest

from kubernetes.harness.administrator import Administrator
from kubernetes.harness.namespace import Namespace, Object, kubectl, name_of
from kubernetes.harness.release import Release
from kubernetes.harness.surroundings import MANUAL_NAMESPACE, STEP_SECONDS


@pytest.fixture
def release() -> Iterator[Release]:
    """Yields the release that the manual's examples will install. They also create its namespace."""
    namespace = Namespace(MANUAL_NAMESPACE)
    assert not namespace.exists(f"namespace/{namespace.name}"), "the namespace of the manual's examples is taken"
    yield Release(namespace)
    Release(namespace).uninstall()
    kubectl("delete", "namespace", namespace.name, "--ignore-not-found", f"--timeout={STEP_SECONDS}s")


@pytest.fixture
def administrator(release: Release, tmp_path: Path) -> Iterator[Administrator]:
    with Administrator(tmp_path) as administrator:
        yield administrator


def definition_without_schema(kind: str) -> Object:
    group, plural = "monitoring.coreos.com", f"{kind.lower()}s"
    anything = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": anything}],
        },
    }


@pytest.fixture
def monitoring_kinds() -> Iterator[None]:
    """Creates stand-ins for the ServiceMonitor and PrometheusRule CRDs, if the cluster lacks them."""
    with ExitStack() as cleanup:
        for definition in map(definition_without_schema, ["ServiceMonitor", "PrometheusRule"]):
            reference = f"crd/{name_of(definition)}"
            if not kubectl("get", reference, "--ignore-not-found", "--output=name"):
                kubectl("create", "--filename=-", stdin=json.dumps(definition))
                cleanup.callback(kubectl, "delete", reference)
        yield

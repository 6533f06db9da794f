"""A Helm release of the chart."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from kubernetes.harness.connection import parse_metrics
from kubernetes.harness.manifests import parse
from kubernetes.harness.namespace import Namespace, Object, is_serving, kubectl, name_of, new_namespace
from kubernetes.harness.store import Store
from kubernetes.harness.surroundings import STEP_SECONDS, cluster_command, given

NAME = "eddyline"
OPERATOR_PODS = "app.kubernetes.io/component=operator"
LEASE = "lease/eddyline-operator"


@dataclass(frozen=True)
class Release:
    """A Helm release of the chart. Each call gives Helm only its own `values`, never earlier values."""

    namespace: Namespace

    @property
    def store(self) -> Store:
        return Store(self.namespace, "main")

    def helm(self, verb: str, *arguments: str, stdin: str = "") -> str:
        return cluster_command("helm", verb, NAME, *arguments, f"--namespace={self.namespace.name}", stdin=stdin)

    def install(self, values: Object) -> None:
        self._with_chart("install", values)

    def upgrade(self, values: Object) -> None:
        self._with_chart("upgrade", values)

    def render(self, values: Object, *flags: str) -> list[Object]:
        return parse(self._with_chart("template", values, *flags))

    def uninstall(self) -> None:
        self.helm("uninstall", "--ignore-not-found", f"--timeout={STEP_SECONDS}s")

    def operators(self) -> list[Object]:
        return [pod for pod in self.namespace.all("pods", f"--selector={OPERATOR_PODS}") if is_serving(pod)]

    def operator_metrics(self) -> dict[str, float]:
        (pod,) = self.operators()
        return parse_metrics(
            kubectl("get", f"--raw=/api/v1/namespaces/{self.namespace.name}/pods/{name_of(pod)}:8741/proxy/metrics")
        )

    def _with_chart(self, verb: str, values: Object, *flags: str) -> str:
        # The packaged chart is what users get, so a file that packaging leaves out is missed here too.
        return self.helm(verb, given("PACKAGE"), "--values=-", *flags, stdin=json.dumps(values))


@contextmanager
def new_release(prefix: str) -> Iterator[Release]:
    """Yields a release in a new namespace, not yet installed. Only one release may be installed at a time."""
    with new_namespace(prefix) as namespace:
        release = Release(namespace)
        try:
            yield release
        finally:
            release.uninstall()

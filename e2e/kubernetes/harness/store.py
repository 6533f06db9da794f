"""An EddylineCluster and its pods. It is called a store here, since "cluster" also means Kubernetes."""

import ssl
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from harness.minio import REGION
from harness.postgres import Database
from harness.waiting import wait_until
from kubernetes.harness.connection import Connection
from kubernetes.harness.manifests import cluster
from kubernetes.harness.namespace import Namespace, Object, condition, eventually, is_serving
from kubernetes.harness.surroundings import given

SERVERS = "stream-server"
QUERY_SERVERS = "query-server"
WORKERS = "compaction-worker"
STATUS_KEYS = {SERVERS: "streamServers", QUERY_SERVERS: "queryServers", WORKERS: "compactionWorkers"}


@dataclass(frozen=True)
class Store:
    namespace: Namespace
    name: str

    @property
    def reference(self) -> str:
        return f"eddylinecluster/{self.name}"

    def change(self, **spec: Any) -> None:
        self.namespace.patch(self.reference, {"spec": spec})

    def selector(self, role: str) -> str:
        return f"app.kubernetes.io/name=eddyline,app.kubernetes.io/component={role},eddyline.dev/cluster={self.name}"

    def deployment(self, role: str) -> str:
        return f"deployment/{self.name}-{role}"

    def pods(self, role: str) -> list[Object]:
        """Returns the pods of this role, including those that are starting or stopping."""
        return self.namespace.all("pods", f"--selector={self.selector(role)}")

    def server_containers(self) -> dict[str, list[tuple[str, int]]]:
        containers = self.namespace.containers(self.selector(SERVERS))
        assert containers
        return containers

    def admin_token(self) -> str:
        return self.namespace.secret(f"{self.name}-admin", "token")

    def connect(self, tls: ssl.SSLContext | None = None) -> Connection:
        """Waits until the store is ready, and returns a connection to its Service with the administrator's token."""
        self.namespace.wait_until_ready(self.reference)
        connection = Connection(self.namespace.get(f"service/{self.name}"), self.admin_token(), tls)
        wait_until(connection.answers, f"the Service {self.name} to lead to a pod")
        return connection

    def connect_to_each_server(self, role: str = SERVERS) -> list[Connection]:
        token = self.admin_token()
        return [Connection(pod, token) for pod in self.pods(role) if is_serving(pod)]

    def wait_for_replicas(self, role: str, count: int) -> None:
        """Waits until the status reports `count` ready replicas of `role`, and exactly that many pods exist."""

        def says_so(item: Object) -> bool:
            replicas = item["status"][STATUS_KEYS[role]]
            return bool(condition(item)) and (replicas["desired"], replicas["ready"]) == (count, count)

        self.namespace.wait_for(self.reference, says_so, f"to report {count} of {role}")
        eventually(lambda: list(map(is_serving, self.pods(role))) == [True] * count, f"{count} pods of {role}")

    def wait_for_rollout(self) -> None:
        """Waits until every stream server pod is ready and runs the current spec."""
        self.namespace.wait_until_ready(self.reference)
        self.namespace.kubectl("rollout", "status", self.deployment(SERVERS))
        eventually(lambda: all(map(is_serving, self.pods(SERVERS))), "the old servers to go")

    def wait_for_settings(self) -> Object:
        """Waits until the settings of the current spec are in force, and returns `status.settings`."""

        def in_force(item: Object) -> bool:
            return bool(condition(item, "SettingsInForce")["status"] == "True")

        return dict(self.namespace.wait_for(self.reference, in_force, "to have its settings")["status"]["settings"])

    def wait_for_condition(self, kind: str, reason: str) -> Object:
        """Waits until the condition has this reason, which is its own name if it is true, and returns the resource."""
        return self.namespace.wait_for(
            self.reference, lambda item: condition(item, kind)["reason"] == reason, f"to report {reason}"
        )

    def scaling_reasons(self) -> list[str]:
        return self.namespace.events(self.name, "Scaled")


@contextmanager
def new_store(namespace: Namespace, name: str, **spec: Any) -> Iterator[Store]:
    """Applies an EddylineCluster, and afterwards deletes it and its pods."""
    store = Store(namespace, name)
    namespace.apply(cluster(name, **spec))
    try:
        yield store
    except BaseException as error:
        error.add_note("\n".join(f"{title}\n{text}" for title, text in namespace.report()))
        raise
    finally:
        namespace.delete(store.reference)
        eventually(lambda: not namespace.all("pods", f"--selector=eddyline.dev/cluster={name}"), "its pods to go")


def empty_database() -> str:
    """Creates an empty PostgreSQL database, and returns its name."""
    name = f"e2e_{uuid.uuid4().hex}"
    Database(f"{given('POSTGRES')}/postgres").sql(f"CREATE DATABASE {name}")
    return name


def empty_catalog_and_store(namespace: Namespace, postgres: str = "", s3: str = "") -> Object:
    """Creates a database and two Secrets, and returns the part of a cluster's spec that names them.

    `postgres` and `s3` are other URLs at which the pods are to reach the two.
    """
    name = empty_database()
    catalog, store = (f"{kind}-{name[-8:]}" for kind in ("catalog", "store"))
    namespace.put_secret(catalog, {"url": f"{postgres or given('POSTGRES')}/{name}"})
    # Static keys and an endpoint keep a node from contacting a cloud or its metadata service.
    credentials = {
        "AWS_ENDPOINT": s3 or given("S3_ENDPOINT"),
        "AWS_ALLOW_HTTP": "true",
        "AWS_ACCESS_KEY_ID": given("S3_ACCESS_KEY"),
        "AWS_SECRET_ACCESS_KEY": given("S3_SECRET_KEY"),
        "AWS_REGION": REGION,
    }
    namespace.put_secret(store, credentials)
    return {
        "catalog": {"secretRef": {"name": catalog, "key": "url"}},
        "store": {"url": f"s3://{given('S3_BUCKET')}/{name}", "secretRef": {"name": store}},
    }

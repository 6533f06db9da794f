from collections.abc import Iterator

import pytest

from harness.workload import Workload
from harness.writers import TABLE
from kubernetes.harness.connection import Connection, on_loopback
from kubernetes.harness.manifests import environment
from kubernetes.harness.namespace import Object
from kubernetes.harness.release import Release, new_release
from kubernetes.harness.store import SERVERS, Store, empty_catalog_and_store

WINDOW_SECONDS = 8
POLL_SECONDS = 1
WINDOW = {"stabilizationWindow": f"{WINDOW_SECONDS}s", "scaling": "Operator"}
SPEC: Object = {
    "env": environment(fragment_age="1s", idle_after="3s"),
    # Four servers and two workers must fit on a small machine.
    "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}},
    "streamServers": {"minReplicas": 2, "maxReplicas": 4, "throughputPerReplica": "100Ki", **WINDOW},
    "compactionWorkers": {"minReplicas": 0, "maxReplicas": 2, "backlogPerReplica": "256Ki", **WINDOW},
}
# For a further cluster.
SMALL: Object = {"resources": SPEC["resources"], "streamServers": {"minReplicas": 1}}


@pytest.fixture(scope="package")
def release() -> Iterator[Release]:
    """The chart with a catalog and a store, and an operator that watches only its own namespace."""
    with new_release("scalable") as installed:
        operator = {"pollInterval": f"{POLL_SECONDS}s", "watchNamespace": installed.namespace.name}
        spec = SPEC | empty_catalog_and_store(installed.namespace)
        installed.install({"operator": operator, "cluster": {"spec": spec}})
        installed.store.connect()
        yield installed


@pytest.fixture
def store(release: Release) -> Iterator[Store]:
    """Yields the store once it has two servers. Its scaling and its settings are reset after the test."""
    release.store.wait_for_replicas(SERVERS, 2)
    yield release.store
    release.store.change(
        streamServers=SPEC["streamServers"], compactionWorkers=SPEC["compactionWorkers"], settings=None
    )


@pytest.fixture
def workload(api: Connection) -> Iterator[Workload]:
    """Yields a `Workload` that sends its requests through the Service. A `with` block starts it."""
    with on_loopback(api) as url:
        yield Workload(lambda: [url])
    api.drop_table(TABLE)

from collections.abc import Generator

import pytest

from kubernetes.harness.connection import Connection
from kubernetes.harness.namespace import Namespace, namespaces_of_tests
from kubernetes.harness.release import Release
from kubernetes.harness.store import Store

# Each folder defines the fixture `release`, and its tests share that installation.


@pytest.fixture
def namespace(release: Release) -> Namespace:
    return release.namespace


@pytest.fixture
def store(release: Release) -> Store:
    return release.store


@pytest.fixture
def api(store: Store) -> Connection:
    return store.connect()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport() -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Adds the resources, the warnings and the end of each pod's log to a failure's report."""
    report = yield
    if report.failed:
        for namespace in namespaces_of_tests():
            report.sections.extend(namespace.report())
    return report

from collections.abc import Iterator

import pytest

from kubernetes.harness.release import Release, new_release
from kubernetes.harness.store import empty_catalog_and_store


@pytest.fixture
def release() -> Iterator[Release]:
    with new_release("ipv6") as installed:
        installed.install({"cluster": {"spec": empty_catalog_and_store(installed.namespace)}})
        yield installed

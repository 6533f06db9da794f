from collections.abc import Iterator

import pytest

from kubernetes.harness.release import Release, new_release


@pytest.fixture(scope="package")
def release() -> Iterator[Release]:
    """Installs the chart with its default values, apart from the image."""
    with new_release("one-pod") as installed:
        installed.install({})
        installed.store.connect()
        yield installed

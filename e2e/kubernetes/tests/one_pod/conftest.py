from collections.abc import Iterator

import pytest

from kubernetes.harness.release import Release, new_release


@pytest.fixture(scope="package")
def release() -> Iterator[Release]:
    """The chart with no values but the image."""
    with new_release("one-pod") as installed:
        installed.install({})
        installed.store.connect()
        yield installed

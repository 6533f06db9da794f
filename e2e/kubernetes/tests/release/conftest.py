from collections.abc import Iterator

import pytest

from kubernetes.harness.release import Release, new_release


@pytest.fixture
def release() -> Iterator[Release]:
    """Each of these tests ends its installation, so none is shared."""
    with new_release("release") as installed:
        installed.install({})
        yield installed

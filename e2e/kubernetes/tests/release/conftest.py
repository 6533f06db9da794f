from collections.abc import Iterator

import pytest

from kubernetes.harness.release import Release, new_release


@pytest.fixture
def release() -> Iterator[Release]:
    """Installs the chart anew for each test, because every test in this folder destroys its installation."""
    with new_release("release") as installed:
        installed.install({})
        yield installed

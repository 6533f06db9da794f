import secrets
from collections.abc import Iterator

import pyarrow as pa
import pytest

from harness.distributed import append_arrow
from kubernetes.harness.manifests import ID
from kubernetes.harness.release import Release, new_release
from kubernetes.harness.store import Store

ROLLOUT = {"strategy": "Canary", "duration": "10s", "percent": 50, "minQueries": 20}
ROWS, TEXTS = 8_000, [f"text{n}" for n in range(12)]


@pytest.fixture(scope="package")
def release() -> Iterator[Release]:
    """One pod with canaries, and a table whose Top-N is much quicker when it is lazy."""
    with new_release("canary") as installed:
        installed.install({"operator": {"pollInterval": "1s"}, "cluster": {"spec": {"settingsRollout": ROLLOUT}}})
        api = installed.store.connect()
        columns = [ID, ID | {"name": "score"}, *({"name": name, "type": "string"} for name in TEXTS)]
        api.put_table("wide", {"columns": columns, "settings": {"use_column_cache": False}})
        for first in range(0, 4 * ROWS, ROWS):
            numbers = {"id": range(first, first + ROWS), "score": [secrets.randbelow(1 << 40) for _ in range(ROWS)]}
            texts = {name: [secrets.token_hex(128) for _ in range(ROWS)] for name in TEXTS}
            append_arrow(api, "wide", pa.table(numbers | texts))
        api.optimize("wide")
        yield installed


@pytest.fixture
def store(release: Release) -> Iterator[Store]:
    """Yields the store with the default settings, and checks afterwards that its pod has not restarted."""
    store = release.store
    containers = store.server_containers()
    store.change(settings=None, settingsRollout={"strategy": "Immediate"})
    store.wait_for_settings()
    store.change(settingsRollout=ROLLOUT)
    yield store
    assert store.server_containers() == containers

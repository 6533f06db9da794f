"""A table whose conversion falls behind slows its appends, and then refuses them."""

import secrets
import time
from functools import partial

from harness.client import ApiError, Client, RetryingClient
from harness.cluster import Cluster
from harness.numbered import SPEC
from harness.waiting import wait_until

LIMIT_BYTES, ROW_BYTES = 1 << 20, 50_000
SMALL = {"--max-backlog": str(LIMIT_BYTES), "--fragment-bytes": "1"}


def try_append(client: Client, table: str = "t") -> ApiError | None:
    try:
        client.append(table, None, [{"v": secrets.token_hex(ROW_BYTES // 2)}])
    except ApiError as error:
        return error
    return None


def test_appends_slow_down_then_stop_then_resume(cluster: Cluster) -> None:
    cluster.flags |= SMALL | {"--backlog-grace": "0s"}
    client = Client(cluster.add_server().url)
    for table in ("t", "other"):
        client.put_table(table, SPEC)

    error = wait_until(partial(try_append, client), "a refusal")
    assert (error.status, error.code, "retry-after" in error.headers) == (429, "overloaded", True)
    assert client.metric("eddyline_slowed_appends_total") > 0
    stored = client.count("t")
    assert LIMIT_BYTES * 0.9 < stored * ROW_BYTES < LIMIT_BYTES * 2
    assert try_append(client, "other") is None

    cluster.add_worker()
    RetryingClient(cluster.urls).append("t", None, [{"v": "last"}])
    assert client.count("t") == stored + 1


def test_workers_that_are_still_starting_trip_nothing(cluster: Cluster) -> None:
    cluster.flags |= SMALL
    client = Client(cluster.add_server().url)
    client.put_table("t", SPEC)
    for _ in range(3 * LIMIT_BYTES // ROW_BYTES):
        assert try_append(client) is None
        time.sleep(0.05)
    wait_until(lambda: client.metric("eddyline_backlog_age_seconds") > 3, "the backlog to be measured")
    assert try_append(client) is None
    assert client.metric("eddyline_slowed_appends_total") == 0

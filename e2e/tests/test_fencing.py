"""A node that wakes up after its work went to another can do no harm."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from harness.client import ApiError, Client, RetryingClient, refusal
from harness.cluster import Cluster
from harness.exchange import Reply
from harness.node import Node
from harness.proxy import Hold, is_file_put, is_log_put
from harness.waiting import wait_until
from harness.writers import SPEC, TABLE, rows

PAYLOADS = f"SELECT payload FROM {TABLE} ORDER BY seq"


@dataclass
class Sleeper:
    """A server that acknowledged offset 0, and was paused while its PUT for offset 1 was on the way."""

    node: Node
    streamlets: list[str]
    late_put: Hold
    late_append: Future[Reply]

    def wake(self) -> ApiError:
        assert {reply.status for reply in self.late_put.release()} == {412}, "the store took the late PUT"
        self.node.resume()
        return refusal(self.late_append.result)


@pytest.fixture
def sleeper(cluster: Cluster, background: ThreadPoolExecutor) -> Sleeper:
    cluster.flags["--idle-after"] = "1h"
    cluster.start(proxied=True)
    client = Client(cluster.urls()[0])
    client.put_table(TABLE, SPEC)
    client.put_stream(TABLE, "s")
    owner = cluster.server_at(client.append(TABLE, "s", rows("early", 0, 1), 0).headers["eddyline-owner"])
    streamlets = cluster.streamlets_of(owner)
    assert streamlets

    hold = cluster.proxies[owner].fault = Hold(is_log_put)
    late_append = background.submit(Client(owner.url, timeout=300).append, TABLE, "s", rows("late", 1, 1), 1)
    hold.wait_for_request()
    owner.pause()
    return Sleeper(owner, streamlets, hold, late_append)


@pytest.fixture
def others(cluster: Cluster, sleeper: Sleeper) -> RetryingClient:
    return RetryingClient(lambda: [server.url for server in cluster.other_than(sleeper.node)])


def test_paused_writer_cannot_ack_after_takeover(cluster: Cluster, sleeper: Sleeper, others: RetryingClient) -> None:
    others.append(TABLE, "s", rows("successor", 1, 1), 1)
    wait_until(lambda: cluster.are_collected(sleeper.streamlets), "the paused server's log to be collected")

    assert sleeper.wake().code in ("unavailable", "offset_already_exists")
    RetryingClient(lambda: [sleeper.node.url]).append(TABLE, "s", rows("awake", 2, 1), 2)
    for url in cluster.urls():
        assert Client(url).column(PAYLOADS) == ["early/0", "successor/1", "awake/2"]


def test_paused_writer_cannot_ack_into_a_dropped_table(
    cluster: Cluster, sleeper: Sleeper, others: RetryingClient
) -> None:
    others.purge_table(TABLE)
    others.put_table(TABLE, SPEC)
    wait_until(lambda: cluster.are_collected(sleeper.streamlets), "the dropped table's log to be collected")

    assert sleeper.wake().code in ("unavailable", "table_not_found", "stream_not_found")
    for url in cluster.urls():
        assert Client(url).count(TABLE) == 0


def test_paused_worker_cannot_publish_after_its_job_went_to_another(cluster: Cluster) -> None:
    hold = Hold(is_file_put)
    client = Client(cluster.add_server().url)
    slow = cluster.add_worker(hold)
    client.put_table(TABLE, SPEC)
    client.append(TABLE, None, rows("a", 0, 3))
    late_file = hold.wait_for_request().target
    slow.pause()

    cluster.add_worker()
    cluster.wait_until_settled()
    published = cluster.bucket.objects("ros/")
    assert not any(late_file.endswith(name) for name in published)

    assert {reply.status for reply in hold.release()} == {200}
    slow.resume()
    wait_until(lambda: cluster.metric("eddyline_compaction_jobs_total", [slow]), "the slow worker to end its job")
    wait_until(lambda: cluster.bucket.objects("ros/") == published, "the late file to be collected")
    assert client.column(PAYLOADS) == ["a/0", "a/1", "a/2"]

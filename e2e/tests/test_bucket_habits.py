"""Buckets as they really behave: they hang, throttle, hold objects, and charge for each request."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from harness.client import Client
from harness.cluster import PATIENT, STILL, Cluster
from harness.exchange import Reply, Request
from harness.numbered import SPEC, assert_holds, numbered
from harness.proxy import Forward, Hold, is_file_put, is_log_put, no_fault, s3_error
from harness.waiting import wait_until


def test_hung_put_costs_an_append_under_five_seconds(cluster: Cluster) -> None:
    cluster.flags |= STILL
    hang: Hold = Hold(lambda request: is_log_put(request) and not hang.requests)
    client = Client(cluster.add_server(hang).url)
    client.put_table("t", SPEC)

    began_at = time.monotonic()
    client.append("t", None, numbered([0]))
    seconds = time.monotonic() - began_at
    print(f"the append took {seconds:.1f} s")
    assert seconds < 5
    assert [reply.status for reply in hang.release()] == [412]
    assert_holds(client, [0])


def test_job_outlasts_a_spell_of_throttling(cluster: Cluster) -> None:
    refused: list[Request] = []

    def slow_down(request: Request, forward: Forward) -> Reply:
        if is_file_put(request) and len(refused) < 5:
            refused.append(request)
            return s3_error(503, "SlowDown")
        return forward(request)

    cluster.flags |= STILL
    client = Client(cluster.add_server(slow_down).url)
    client.put_table("t", SPEC)
    client.append("t", None, numbered(range(3)))
    client.optimize("t")
    assert len(refused) == 5
    assert client.metric("eddyline_compaction_jobs_total", outcome="failed") == 0


def test_no_name_is_written_twice_within_a_second(cluster: Cluster) -> None:
    writes: dict[str, list[float]] = {}

    def record(request: Request, forward: Forward) -> Reply:
        if request.method == "PUT":
            writes.setdefault(request.target, []).append(time.monotonic())
        return forward(request)

    client = Client(cluster.add_server(record).url)
    client.put_table("t", SPEC)
    for key in range(10):
        client.append("t", None, numbered([key]))
        client.optimize("t")
    cluster.wait_until_settled()
    gaps = {name: [later - earlier for earlier, later in pairwise(times)] for name, times in writes.items()}
    # The probe is written again on purpose, to see that the store refuses that.
    assert any(gaps[name] for name in gaps if name.endswith("eddyline.probe"))
    assert [name for name in gaps if min(gaps[name], default=1) < 1] == []


def test_object_under_a_hold_blocks_no_other_garbage(cluster: Cluster) -> None:
    held: list[str] = []

    def refuse(request: Request, forward: Forward) -> Reply:
        if request.method in ("POST", "DELETE") and any(
            name in request.target + request.body.decode() for name in held
        ):
            return s3_error(403, "AccessDenied")
        return forward(request)

    client = Client(cluster.add_server(refuse).url)
    client.put_table("t", SPEC)
    for key in range(4):
        client.append("t", None, numbered([key]))
        client.optimize("t")
        held += [] if key else client.column("SELECT path FROM system.files")

    wait_until(lambda: client.metric("eddyline_garbage_failures_total") > 0, "a failed deletion")
    wait_until(lambda: cluster.catalog.number("SELECT count(*) FROM garbage") == 1, "the other garbage to go")
    held.clear()
    cluster.wait_until_settled()
    assert len(cluster.bucket.objects("ros/")) == 2


def test_conversion_reads_each_entry_once(cluster: Cluster) -> None:
    cluster.flags |= PATIENT
    client = Client(cluster.add_server().url)
    client.put_table("t", SPEC)
    for key in range(30):
        client.append("t", None, numbered([key]))
    worker = cluster.add_worker(no_fault)
    cluster.wait_until_settled()

    reads = Counter(line for line in cluster.proxies[worker].requests if line.startswith("GET") and ".entry" in line)
    assert list(reads.values()) == [1] * 30
    assert_holds(client, range(30))


def test_commit_delay_bounds_the_writes_to_a_log(cluster: Cluster, background: ThreadPoolExecutor) -> None:
    cluster.flags |= STILL
    server = cluster.add_server(no_fault)
    client = Client(server.url)
    client.put_table("t", SPEC | {"commitDelay": "1s"})

    def write(first: int) -> None:
        time.sleep(first / 100)
        for key in range(first, first + 3):
            client.append("t", None, numbered([key]))

    began_at = time.monotonic()
    list(background.map(write, range(0, 60, 3)))
    assert cluster.proxies[server].log_puts <= 1 + (time.monotonic() - began_at)
    assert_holds(client, range(60))

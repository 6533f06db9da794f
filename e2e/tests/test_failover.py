"""Three servers and two workers, of which some die, stall or leave."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from harness.client import Client, RetryingClient, refusal
from harness.cluster import STILL, Cluster
from harness.node import Node
from harness.waiting import wait_until
from harness.workload import Workload
from harness.writers import SPEC, TABLE, CommittedWriter, rows

TAKEOVERS = "eddyline_takeovers_total"
# One stream of each type that a `Workload` keeps open.
LASTING_STREAMS = ("committed-0", "buffered", "pending.abandoned")


def owner_of(cluster: Cluster, stream: str) -> Node:
    api = RetryingClient(cluster.urls)
    return cluster.server_at(wait_until(lambda: api.stream(TABLE, stream)["server"], f"{stream} to have a server"))


def wait_for_takeover(cluster: Cluster, workload: Workload, victim: Node, strike: Callable[[], None]) -> None:
    takeovers = partial(cluster.metric, TAKEOVERS, [node for node in cluster.nodes if node is not victim])
    before = takeovers()
    strike()
    workload.wait_until(lambda: takeovers() > before, "a takeover")
    workload.wait_for_progress()


def test_writers_of_every_type_outlive_killed_servers(cluster: Cluster) -> None:
    cluster.start()
    with Workload(cluster.urls) as workload:
        for number, stream in enumerate(LASTING_STREAMS):
            workload.wait_for_progress()
            victim, worker = owner_of(cluster, stream), cluster.workers[number % 2]
            worker.kill()
            wait_for_takeover(cluster, workload, victim, victim.kill)
            victim.start()
            worker.start()
        workload.wait_for_progress()
    assert workload.faults(), "no kill was felt"

    cluster.wait_until_settled()
    for url in cluster.urls():
        workload.check(Client(url))
    Client(cluster.urls()[0]).verify(TABLE)


def test_writers_of_every_type_outlive_a_server_paused_past_clean_up(cluster: Cluster) -> None:
    cluster.start()
    in_rotation = cluster.urls()
    with Workload(lambda: list(in_rotation), attempt_timeout=10) as workload:
        workload.wait_for_progress()
        victim = owner_of(cluster, "committed-0")
        streamlets = cluster.streamlets_of(victim)
        assert streamlets

        def pause() -> None:
            victim.pause()
            # Stop sending to the paused server, as a load balancer would. Requests already sent wait in its sockets.
            in_rotation.remove(victim.url)

        wait_for_takeover(cluster, workload, victim, pause)
        workload.wait_until(lambda: cluster.are_collected(streamlets), "the paused server's logs to be collected")

        victim.resume()
        in_rotation[:] = [victim.url]
        workload.wait_for_progress()
    for url in cluster.urls():
        workload.check(Client(url))
    Client(cluster.urls()[0]).verify(TABLE)


def test_rolling_restart_under_load_loses_nothing(cluster: Cluster) -> None:
    cluster.start()
    with Workload(cluster.urls) as workload:
        for node in cluster.nodes:
            workload.wait_for_progress()
            node.terminate()
            node.start()
        workload.wait_for_progress()


def test_acknowledged_row_is_in_the_next_query_on_every_server(cluster: Cluster) -> None:
    cluster.start()
    clients = [Client(url) for url in cluster.urls()]
    clients[0].put_table(TABLE, SPEC)
    clients[0].put_stream(TABLE, "s")
    for seq in range(30):
        writer, *readers = clients[seq % 3 :] + clients[: seq % 3]
        writer.append(TABLE, "s" if seq % 2 else None, rows("w", seq, 1))
        assert [reader.count(TABLE) for reader in readers] == [seq + 1, seq + 1]


@pytest.mark.parametrize("silence", [Node.kill, Node.pause], ids=["dead", "paused"])
def test_acknowledged_row_is_in_the_next_query_while_its_owner_is_silent(
    cluster: Cluster, silence: Callable[[Node], None]
) -> None:
    cluster.flags |= STILL
    cluster.start()
    writer = committed_writer(cluster)
    owner = owner_of(cluster, writer.name)
    readers = [Client(server.url) for server in cluster.other_than(owner)]
    # Query first, so that the readers remember a state of the log that the next append makes out of date.
    assert [reader.count(TABLE) for reader in readers] == [writer.must_see] * 2
    writer.step()
    silence(owner)
    assert [reader.count(TABLE) for reader in readers] == [writer.must_see] * 2


def committed_writer(cluster: Cluster) -> CommittedWriter:
    """Returns a `CommittedWriter` that has already appended, so that its stream has an owner."""
    api = RetryingClient(cluster.urls)
    api.put_table(TABLE, SPEC)
    writer = CommittedWriter("s", api)
    writer.step()
    return writer


def test_appends_resume_within_ten_seconds_of_a_kill(cluster: Cluster) -> None:
    cluster.flags = {}
    cluster.start()
    writer = committed_writer(cluster)
    owner = owner_of(cluster, writer.name)

    killed_at = time.monotonic()
    owner.kill()
    writer.step()
    seconds = time.monotonic() - killed_at

    print(f"appends resumed {seconds:.2f} s after SIGKILL")
    assert seconds < 10
    assert cluster.metric(TAKEOVERS) > 0
    assert writer.api.count(TABLE) == writer.must_see


def test_appends_resume_within_one_second_of_a_sigterm(cluster: Cluster, background: ThreadPoolExecutor) -> None:
    cluster.flags = {}
    cluster.start()
    writer = committed_writer(cluster)
    owner = owner_of(cluster, writer.name)

    def timed_append() -> float:
        began_at = time.monotonic()
        writer.step()
        return time.monotonic() - began_at

    exit_of_owner = background.submit(owner.terminate)
    waits = []
    while not exit_of_owner.done():
        waits.append(timed_append())
    exit_of_owner.result()
    waits.append(timed_append())

    print(f"the longest of {len(waits)} appends around SIGTERM took {max(waits):.2f} s")
    assert max(waits) < 1
    assert owner_of(cluster, writer.name) is not owner
    assert writer.api.count(TABLE) == writer.must_see


def test_server_turns_unready_but_answers_while_it_shuts_down(cluster: Cluster, background: ThreadPoolExecutor) -> None:
    cluster.flags["--shutdown-delay"] = "5s"
    cluster.start(workers=0)
    writer = committed_writer(cluster)
    owner = owner_of(cluster, writer.name)
    leaving = Client(owner.url)
    assert leaving.is_ready()

    exit_of_owner = background.submit(owner.terminate)
    wait_until(lambda: not leaving.is_ready(), "the server to turn unready")
    leaving.append(TABLE, writer.name, rows(writer.name, writer.must_see, 1), writer.must_see)
    assert leaving.count(TABLE) == writer.must_see + 1
    exit_of_owner.result()


@pytest.mark.parametrize("service", ["postgres", "minio"])
def test_restart_of_a_service_costs_only_retryable_errors(
    cluster: Cluster, request: pytest.FixtureRequest, service: str
) -> None:
    cluster.start()
    with Workload(cluster.urls) as workload:
        workload.wait_for_progress()
        with request.getfixturevalue(service).down():
            # `optimize` needs both the catalog and the store, so it fails whichever is down.
            felt = refusal(lambda: Client(cluster.urls()[0]).optimize(TABLE))
            assert (felt.status, felt.code) == (503, "unavailable")
            workload.wait_until(workload.faults, "the workload to feel the outage")
        workload.wait_for_progress()
    assert set(workload.faults()) <= {"unavailable", "overloaded"}
    assert all(node.running for node in cluster.nodes)

    cluster.wait_until_settled()
    workload.check(Client(cluster.urls()[0]))
    Client(cluster.urls()[0]).verify(TABLE)

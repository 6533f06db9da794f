"""Appends, upserts, deletes and queries on a cluster whose nodes are killed in turn."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import cycle

from harness import writers
from harness.client import RetryingClient
from harness.cluster import Cluster
from harness.workload import EVERY_TYPE, Workload
from soak import upserts

FLAGS = {
    # The cache is small so that it fills within minutes. A cache that kept growing would look like a leak.
    "--cache-memory": "16Mi",
    # This is the default. With it, conversion keeps up even on two busy cores.
    "--fragment-age": "10s",
}


class Load:
    """Starts a cluster and keeps it busy. Old rows are deleted, so each writer has at most about `2 * keep_rows`."""

    def __init__(self, cluster: Cluster, keep_rows: int) -> None:
        cluster.flags |= FLAGS
        cluster.start(servers=3, workers=2)
        # These are never killed, so what they leak adds up.
        self.survivors = {"server": cluster.servers[0], "worker": cluster.workers[0]}
        self.victims = [cluster.servers[1], cluster.workers[1], cluster.servers[2]]
        self.kills = 0
        self.workload = Workload(cluster.urls, {**EVERY_TYPE, "pending": writers.TidyPendingWriter})
        self.upserter = upserts.Upserter(RetryingClient(cluster.urls))
        self.workload.add(self.upserter.step)
        self.workload.add(partial(self.workload.trim, RetryingClient(cluster.urls), keep_rows))
        self._cluster = cluster
        self._next_victims = cycle(self.victims)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Runs the load during the `with` block.

        Then waits for the backlog to drain, and checks each server's answers.
        """
        with self.workload:
            self._wait_for_progress()
            yield
        self._cluster.wait_until_settled()
        for client in self._cluster.clients():
            self.workload.check(client)
            self.upserter.check(client)
        for table in (writers.TABLE, upserts.TABLE):
            self._cluster.clients()[0].verify(table)
        self._assert_nodes_run()

    def kill_next(self) -> None:
        """Kills and restarts the next victim. Returns once every writer and the reader have made progress again."""
        self._assert_nodes_run()
        victim = next(self._next_victims)
        if victim in self._cluster.servers:
            self.workload.wait_until(partial(self._cluster.streamlets_of, victim), "the victim to write a log")
        victim.kill()
        self.kills += 1
        victim.start()
        self._wait_for_progress()

    def _wait_for_progress(self) -> None:
        upserted = self.upserter.rows
        self.workload.wait_for_progress()
        self.workload.wait_until(lambda: self.upserter.rows > upserted, "an upsert")

    def _assert_nodes_run(self) -> None:
        for node in self._cluster.nodes:
            assert node.running, f"a node ended by itself; see {node.log_path}"

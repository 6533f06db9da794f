"""Nodes that share a PostgreSQL catalog and a bucket."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from harness.client import Client
from harness.minio import Bucket, aws_environment
from harness.node import Node
from harness.postgres import Database
from harness.proxy import Fault, Proxy, no_fault
from harness.waiting import wait_until

# With these flags, conversion and clean-up happen many times within a test. `--server-timeout` keeps its default.
BRISK = {"--fragment-age": "1s", "--idle-after": "3s", "--garbage-grace": "1s"}
# With these flags, rows stay in the log and streams keep their owners until the test calls `optimize`.
STILL = {"--fragment-age": "1h", "--idle-after": "1h", "--garbage-grace": "1s"}
# With these flags, no node is taken for dead however slow the machine is, so none loses a stream or a job.
PATIENT = {"--server-timeout": "1h"}


def command_line(flags: Mapping[str, str]) -> list[str]:
    return [word for flag in flags.items() for word in flag]


class Cluster:
    """Starts nodes on one catalog and one bucket, and kills them all when the `with` block ends.

    A change to an attribute, such as `flags`, applies only to the nodes that are added afterwards.
    """

    def __init__(self, binary: Path, directory: Path, catalog: Database, bucket: Bucket) -> None:
        self.catalog = catalog
        self.bucket = bucket
        self.binary = binary
        # Returns the URL that nodes use for a catalog.
        # A test can replace it to route nodes through a pooler or a relay.
        self.url_of: Callable[[Database], str] = lambda database: database.url
        self.environment: dict[str, str] = {}
        self.flags = dict(BRISK)
        self.servers: list[Node] = []
        self.workers: list[Node] = []
        self.query_servers: list[Node] = []
        self.proxies: dict[Node, Proxy] = {}
        self._directory = directory
        self._started = 0
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def nodes(self) -> list[Node]:
        return self.servers + self.workers + self.query_servers

    def start(self, servers: int = 3, workers: int = 2, proxied: bool = False) -> None:
        for _ in range(servers):
            self.add_server(no_fault if proxied else None)
        for _ in range(workers):
            self.add_worker(no_fault if proxied else None)

    def add_server(self, fault: Fault | None = None) -> Node:
        """Starts a stream server. With a `fault`, it reaches the store through its own proxy, `self.proxies[node]`."""
        self.servers.append(self._add("stream-server", fault))
        return self.servers[-1]

    def add_worker(self, fault: Fault | None = None) -> Node:
        self.workers.append(self._add("compaction-worker", fault))
        return self.workers[-1]

    def add_query_server(self) -> Node:
        self.query_servers.append(self._add("query-server", None))
        return self.query_servers[-1]

    def urls(self) -> list[str]:
        """Returns the URLs of the stream servers whose process exists, even if it is paused or shutting down."""
        return [server.url for server in self.servers if server.running]

    def clients(self) -> list[Client]:
        return [Client(url) for url in self.urls()]

    def server_at(self, url: str) -> Node:
        (server,) = (server for server in self.servers if server.url == url)
        return server

    def other_than(self, *excluded: Node) -> list[Node]:
        return [server for server in self.servers if server.running and server not in excluded]

    def metric(self, name: str, nodes: list[Node] | None = None, **labels: str) -> float:
        """Returns the sum of the metric over the running `nodes`, which are all the cluster's nodes by default."""
        return sum(Client(node.url).metric(name, **labels) for node in nodes or self.nodes if node.running)

    def wait_until_settled(self) -> None:
        """Returns once every log is sealed, all that is visible is converted, and no job or garbage is left."""
        work = ("streamlets", "fragments WHERE held_by IS NULL", "leases", "garbage")
        total = " + ".join(f"(SELECT count(*) FROM {rows})" for rows in work)
        wait_until(lambda: self.catalog.number(f"SELECT {total}") == 0, "conversion and clean-up to finish")

    def wait_for_heartbeats(self) -> None:
        """Returns once every node in the catalog has sent a new heartbeat."""
        latest = self.catalog.number("SELECT max(heartbeat_at) FROM servers")
        wait_until(lambda: self.catalog.number("SELECT min(heartbeat_at) FROM servers") > latest, "heartbeats")

    def streamlets_of(self, server: Node) -> list[str]:
        """The ids of the streamlets that the server has open."""
        owner = f"SELECT id FROM servers WHERE url = '{server.url}'"
        return self.catalog.sql(f"SELECT id FROM streamlets WHERE server_id IN ({owner})")

    def are_collected(self, streamlets: list[str]) -> bool:
        """Whether these streamlets are sealed, converted and deleted from the bucket."""
        ids = "SELECT id FROM streamlets UNION SELECT streamlet_id FROM fragments UNION SELECT object_id FROM garbage"
        return set(streamlets).isdisjoint(self.catalog.sql(ids))

    def _add(self, role: str, fault: Fault | None) -> Node:
        self._started += 1
        proxy = None if fault is None else self._cleanup.enter_context(Proxy(self.bucket.minio, fault))
        flags = {"--role": role, "--catalog": self.url_of(self.catalog), "--store": self.bucket.url, **self.flags}
        environment = aws_environment((proxy or self.bucket.minio).url) | self.environment
        node = Node(self.binary, self._directory / f"{role}-{self._started}", *command_line(flags), env=environment)
        if proxy is not None:
            self.proxies[node] = proxy
        return self._cleanup.enter_context(node)

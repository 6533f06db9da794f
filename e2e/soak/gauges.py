"""Tracks the figures that must stop growing during the soak, such as memory, and checks that they have."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from statistics import median

from bench.usage import resident_bytes
from harness.node import Node
from harness.postgres import Database

MIB = 1 << 20


@dataclass(frozen=True)
class Gauge:
    name: str
    read: Callable[[], float]
    # Growth counts as noise up to `share` times the earlier level, plus `amount`.
    share: float
    amount: float
    samples: list[float] = field(default_factory=list)

    def sample(self) -> None:
        self.samples.append(self.read())

    def thirds(self) -> list[float]:
        """Returns the median of each third of the samples. Medians hide the spikes that kills and merges cause."""
        count = len(self.samples)
        return [median(self.samples[count * third // 3 : count * (third + 1) // 3]) for third in range(3)]

    def limit(self) -> float:
        """Returns the highest median allowed in the run's last third.

        The limit is based on the second third, because the first is warm-up.
        """
        return self.thirds()[1] * (1 + self.share) + self.amount

    def is_level(self) -> bool:
        return self.thirds()[2] <= self.limit()


def gauges(nodes: Mapping[str, Node], catalog: Database) -> list[Gauge]:
    def memory(node: Node) -> float:
        return resident_bytes(node) / MIB

    def descriptors(node: Node) -> float:
        return len(os.listdir(f"/proc/{node.pid}/fd"))

    tables = catalog.sql("SELECT relname FROM pg_stat_user_tables")
    rows = "SELECT " + " + ".join(f"(SELECT count(*) FROM {table})" for table in tables)
    size = "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables"
    return [
        *(Gauge(f"{name}, resident MiB", partial(memory, node), 0.05, 8) for name, node in nodes.items()),
        # The allowance is wide, because connection pools stay at their peak size for a while.
        *(Gauge(f"{name}, descriptors", partial(descriptors, node), 0.1, 15) for name, node in nodes.items()),
        Gauge("catalog, rows", partial(catalog.number, rows), 0.2, 15),
        # The size includes indexes, and dead rows that PostgreSQL has not vacuumed yet.
        Gauge("catalog, MiB on disk", lambda: catalog.number(size) / MIB, 0.2, 0.5),
    ]

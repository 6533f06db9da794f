"""What each part of the benchmark is given, and what it returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from bench.query import Query

Q = TypeVar("Q", bound=Query)


@dataclass(frozen=True)
class Setup:
    binary: Path
    # Keeps generated data and loaded tables for later runs.
    work_dir: Path
    # Multiplies the numbers of rows, files and tables, and the durations. The published figures use 1.
    scale: float
    # How long one engine may repeat one query, once it has had the fewest runs.
    budget_seconds: float
    # The queries to run, by name. Empty stands for all.
    queries: tuple[str, ...] = ()
    # Without peers, the suites of queries time Eddyline alone and cannot check its answers.
    peers: bool = True
    # Where `top_n` draws its chart.
    chart: Path | None = None
    # What `load` compares its times with.
    released_binary: Path | None = None

    def scaled(self, full: int, least: int = 1) -> int:
        return max(least, round(full * self.scale))

    def shrunk(self, share: float) -> "Setup":
        return replace(self, scale=self.scale * share)

    def chosen(self, queries: Sequence[Q]) -> list[Q]:
        return [query for query in queries if not self.queries or query.name in self.queries]


@dataclass(frozen=True)
class Target:
    claim: str
    measured: str
    met: bool


@dataclass(frozen=True)
class Section:
    title: str
    markdown: str
    targets: list[Target] = field(default_factory=list)

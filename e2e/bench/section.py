"""What each part of the benchmark is given, and what it returns."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Setup:
    binary: Path
    # Keeps generated data and loaded tables for later runs.
    work_dir: Path
    # Multiplies the numbers of rows, files and tables, and the durations. The published figures use 1.
    scale: float
    # The queries of `top_n` and `scans` to run, by name. Empty stands for all.
    queries: tuple[str, ...] = ()
    # Whether to run the other engines. If not, `top_n` and `scans` time Eddyline alone and cannot check its answers.
    peers: bool = True
    # Where `top_n` draws its chart.
    chart: Path | None = None

    def scaled(self, full: int, least: int = 1) -> int:
        return max(least, round(full * self.scale))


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

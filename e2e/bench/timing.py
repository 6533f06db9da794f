"""Times one query on several engines, with as many runs as fit a budget."""

import resource
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from statistics import median
from typing import Protocol

import pyarrow as pa

BUDGET_SECONDS = 2.0
LEAST_RUNS = 3
MOST_RUNS = 101
# A variant is dropped once its fastest run is this many times slower than the same engine's best variant.
HOPELESS_RATIO = 2
# A warm-up must take at least this long to be enough evidence for dropping a slow variant. A shorter warm-up may be
# mostly the loading of metadata, which later runs skip.
TELLING_WARM_UP_SECONDS = 1.0


class Variant(Protocol):
    """One way to run queries on an engine. In `sql`, a table is written as `{name}`."""

    def fetch(self, sql: str) -> pa.Table: ...

    def run(self, sql: str) -> None:
        """Returns once the whole result is there, and leaves it unparsed: parsing would time Python."""


@dataclass(frozen=True)
class Contender:
    sql: str
    variants: Mapping[str, Variant]


@dataclass(frozen=True)
class Timing:
    """The median time of an engine's fastest variant."""

    seconds: float
    runs: int
    variant: str


@dataclass
class _Trial:
    name: str
    variant: Variant
    sql: str
    warm_up_seconds: float = 0.0
    warm_up_is_telling: bool = False
    runs: list[float] = field(default_factory=list)

    @property
    def fastest(self) -> float:
        return min([self.warm_up_seconds, *self.runs])

    def is_hopeless_beside(self, best_seconds: float) -> bool:
        return (self.warm_up_is_telling or bool(self.runs)) and self.fastest > HOPELESS_RATIO * best_seconds


def race(contenders: Mapping[str, Contender], check: Callable[[str, pa.Table], None]) -> dict[str, Timing]:
    """Times every variant, and returns the best timing of each engine.

    First, each variant runs once as a warm-up, in the order given. `check` is called with its name and its answer.
    """
    trials = {
        engine: [_Trial(name, variant, contender.sql) for name, variant in contender.variants.items()]
        for engine, contender in contenders.items()
    }
    for engine, variants in trials.items():
        for trial in variants:
            check(f"{engine} ({trial.name})", _warm_up(trial))

    # The engines take turns, so that a busy spell of the machine slows them all.
    while True:
        trials = {engine: _promising(variants) for engine, variants in trials.items()}
        due = [trial for variants in trials.values() for trial in variants if _needs_more(trial.runs)]
        if not due:
            return {engine: _best(variants) for engine, variants in trials.items()}
        for trial in due:
            trial.runs.append(seconds_of(trial.variant, trial.sql))


def runs_of(variant: Variant, sql: str) -> list[float]:
    """Runs `sql` repeatedly within the time budget, and returns each run's seconds. It does no warm-up run."""
    runs: list[float] = []
    while _needs_more(runs):
        runs.append(seconds_of(variant, sql))
    return runs


def seconds_of(variant: Variant, sql: str) -> float:
    start = time.perf_counter()
    variant.run(sql)
    return time.perf_counter() - start


def _warm_up(trial: _Trial) -> pa.Table:
    blocks, start = _blocks_read(), time.perf_counter()
    answer = trial.variant.fetch(trial.sql)
    trial.warm_up_seconds = time.perf_counter() - start
    trial.warm_up_is_telling = trial.warm_up_seconds >= TELLING_WARM_UP_SECONDS and _blocks_read() == blocks
    return answer


def _blocks_read() -> int:
    """Counts the disk blocks that this process has read. It shows when an in-process engine missed the page cache."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock


def _needs_more(runs: list[float]) -> bool:
    return len(runs) < LEAST_RUNS or (len(runs) < MOST_RUNS and sum(runs) < BUDGET_SECONDS)


def _promising(variants: list[_Trial]) -> list[_Trial]:
    best_seconds = min(trial.fastest for trial in variants)
    return [trial for trial in variants if not trial.is_hopeless_beside(best_seconds)]


def _best(variants: list[_Trial]) -> Timing:
    timings = (Timing(median(trial.runs), len(trial.runs), trial.name) for trial in variants)
    return min(timings, key=lambda timing: timing.seconds)

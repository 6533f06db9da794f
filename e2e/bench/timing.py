"""Times one query on several engines, with as many runs as fit a budget."""

import resource
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from statistics import median
from typing import Protocol

import pyarrow as pa

from bench.query import DRAWS

BUDGET_SECONDS = 2.0
LEAST_RUNS = 3
MOST_RUNS = 101
# More, since runs with different constants do different work.
LEAST_VARIED_RUNS = 7
# A variant is given up once its fastest run is this many times slower than that of its engine's best variant.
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
class Course:
    """What the engines of a race run. Draw 0 is the warm-up, and draw *n* is timed run *n*."""

    # Takes the engine and the draw.
    sql: Callable[[str, int], str]
    # Takes the engine with its variant, the draw and the answer. Raises if that is wrong.
    check: Callable[[str, int, pa.Table], None]
    # Whether the draws differ.
    varies: bool
    budget_seconds: float


@dataclass(frozen=True)
class Timing:
    """The median time of an engine's fastest variant."""

    seconds: float
    runs: int
    variant: str
    # In the answer of the last run.
    rows: int


@dataclass
class _Trial:
    engine: str
    name: str
    variant: Variant
    warm_up_seconds: float = 0.0
    warm_up_is_telling: bool = False
    runs: list[float] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.engine} ({self.name})"

    @property
    def fastest(self) -> float:
        return min([self.warm_up_seconds, *self.runs])

    def is_hopeless_beside(self, best_seconds: float) -> bool:
        return (self.warm_up_is_telling or bool(self.runs)) and self.fastest > HOPELESS_RATIO * best_seconds


def race(engines: Mapping[str, Mapping[str, Variant]], course: Course) -> dict[str, Timing]:
    """Warms up each variant of each engine once, and then times them. Checks answers before and after."""
    trials = [_Trial(engine, *variant) for engine, variants in engines.items() for variant in variants.items()]
    for trial in trials:
        course.check(str(trial), 0, _warm_up(trial, course.sql(trial.engine, 0)))

    # The engines take turns, so that a busy spell of the machine slows them all.
    while due := _due(trials := _promising(trials), course):
        for trial in due:
            trial.runs.append(seconds_of(trial.variant, course.sql(trial.engine, len(trial.runs) + 1)))
    return {engine: _finish([trial for trial in trials if trial.engine == engine], course) for engine in engines}


def runs_of(variant: Variant, sql: str, budget_seconds: float) -> list[float]:
    """The seconds of each run. The caller warms up."""
    runs: list[float] = []
    while _needs_more(runs, budget_seconds):
        runs.append(seconds_of(variant, sql))
    return runs


def seconds_of(variant: Variant, sql: str) -> float:
    start = time.perf_counter()
    variant.run(sql)
    return time.perf_counter() - start


def _warm_up(trial: _Trial, sql: str) -> pa.Table:
    blocks, start = _blocks_read(), time.perf_counter()
    answer = trial.variant.fetch(sql)
    trial.warm_up_seconds = time.perf_counter() - start
    trial.warm_up_is_telling = trial.warm_up_seconds >= TELLING_WARM_UP_SECONDS and _blocks_read() == blocks
    return answer


def _blocks_read() -> int:
    """Counts the disk blocks that this process has read. It shows when an in-process engine missed the page cache."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock


def _needs_more(runs: list[float], budget_seconds: float, least: int = LEAST_RUNS, most: int = MOST_RUNS) -> bool:
    return len(runs) < least or (len(runs) < most and sum(runs) < budget_seconds)


def _due(trials: list[_Trial], course: Course) -> list[_Trial]:
    if not course.varies:
        return [trial for trial in trials if _needs_more(trial.runs, course.budget_seconds)]
    # All stop together, so that their medians are over the same draws.
    all_go_on = all(_needs_more(trial.runs, course.budget_seconds, LEAST_VARIED_RUNS, DRAWS - 1) for trial in trials)
    return trials if all_go_on else []


def _promising(trials: list[_Trial]) -> list[_Trial]:
    def best_seconds(engine: str) -> float:
        return min(trial.fastest for trial in trials if trial.engine == engine)

    return [trial for trial in trials if not trial.is_hopeless_beside(best_seconds(trial.engine))]


def _finish(variants: list[_Trial], course: Course) -> Timing:
    """Checks the best variant again, since warm caches answer by other code than the warm-up did."""
    best = min(variants, key=lambda trial: median(trial.runs))
    last_draw = len(best.runs)
    answer = best.variant.fetch(course.sql(best.engine, last_draw))
    course.check(str(best), last_draw, answer)
    return Timing(median(best.runs), len(best.runs), best.name, answer.num_rows)

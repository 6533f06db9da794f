"""Whether lazy reading ever loses to eager reading, as the LIMIT grows far past the default gate."""

from dataclasses import dataclass
from statistics import median

import numpy as np
import pyarrow.parquet as pq

from bench import loaded, report, served, suite, tables, timing
from bench.answers import BenchmarkError
from bench.report import megabytes, milliseconds, progress
from bench.section import Section, Setup, Target
from bench.served import Eddyline
from harness.node import Node

LIMITS = [10**power for power in range(7)]
QUERY = f"SELECT {suite.REVIEW} FROM {{reviews}} ORDER BY helpful_votes DESC"
EAGER = "query_plan_optimize_lazy_materialization = false"
MOST_RATIO = 1.1
# An eager run takes many seconds, so it is repeated only in a close race: when the lazy run takes more than this share
# of the eager run's time.
CLOSE_RATIO = 0.5
CLOSE_RUNS = 3


@dataclass(frozen=True)
class Step:
    limit: int
    lazy_seconds: float
    eager_seconds: float
    lazy_bytes: int
    eager_bytes: int

    @property
    def ratio(self) -> float:
        return self.lazy_seconds / self.eager_seconds


def run(setup: Setup) -> Section:
    votes = pq.read_table(tables.reviews_file(setup), columns=["helpful_votes"]).column(0).to_numpy()
    best = np.sort(votes)[::-1]
    with served.serving(Node(setup.binary, loaded.node_dir(setup, ["reviews"])), served.ARROW) as engine:
        # The largest goes first: its warm-up fills the page cache for the eager runs, which get none of their own.
        steps = [_step(setup, engine, limit, best[:limit].tolist()) for limit in reversed(LIMITS)][::-1]
    header = ["LIMIT", "Gate open", "Eager", "Time against eager", "bytesRead", "Eager bytesRead"]
    rows = (
        [
            f"{step.limit:,}",
            milliseconds(step.lazy_seconds),
            milliseconds(step.eager_seconds),
            f"{step.ratio:.3g}x",
            megabytes(step.lazy_bytes),
            megabytes(step.eager_bytes),
        ]
        for step in steps
    )
    markdown = (
        f"`{QUERY.format(reviews='reviews')} LIMIT n`\n\n{report.table(header, rows, '--:')}\n\n"
        f"Gate open is the median of warm runs with `{suite.OPEN_GATE}`.\n"
        f"Eager has `{EAGER}`, and is one run, or the fastest of {CLOSE_RUNS} where the times are close.\n"
        "Replies are Arrow. The sort keys of each lazy answer are checked against the source file."
    )
    worst = max(steps, key=lambda step: step.ratio)
    claim = f"With the gate open, no LIMIT is over {MOST_RATIO - 1:.0%} slower than eager"
    target = Target(claim, f"{worst.ratio:.2f}x at LIMIT {worst.limit:,}", worst.ratio <= MOST_RATIO)
    return Section("Sweep of LIMIT", markdown, [target])


def _step(setup: Setup, engine: Eddyline, limit: int, keys: list[int]) -> Step:
    lazy, eager = (f"{QUERY} LIMIT {limit} SETTINGS {setting}" for setting in (suite.OPEN_GATE, EAGER))
    if engine.fetch(lazy).column(0).to_pylist() != keys:
        raise BenchmarkError(f"the top {limit:,} has the wrong sort keys")
    lazy_seconds = median(timing.runs_of(engine, lazy, setup.budget_seconds))
    eager_seconds = timing.seconds_of(engine, eager)
    if lazy_seconds > CLOSE_RATIO * eager_seconds:
        eager_seconds = min(eager_seconds, *(timing.seconds_of(engine, eager) for _ in range(CLOSE_RUNS - 1)))
    progress(f"LIMIT {limit:,}: gate open {milliseconds(lazy_seconds)}, eager {milliseconds(eager_seconds)}")
    return Step(limit, lazy_seconds, eager_seconds, engine.usage(lazy).bytes_read, engine.usage(eager).bytes_read)

"""Runs the generator's statements."""

import sys
import time
from collections.abc import Iterable
from dataclasses import replace

from conformance.generator.statement import statement
from conformance.generator.tables import tables
from conformance.judge import Judge, Verdict
from conformance.shrinking import shrunk
from conformance.tally import Finding, Tally, cause

STATEMENTS_PER_SEED = 150
SECONDS_BETWEEN_PROGRESS = 30


class Trial:
    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self._loaded_seed: int | None = None

    def run(self, seeds: Iterable[int], queries: int) -> Tally:
        """Runs the statements of one seed after another, until `queries` statements have been compared."""
        tally = Tally()
        reported = time.monotonic()
        for seed in seeds:
            for index in range(STATEMENTS_PER_SEED):
                if tally.compared >= queries:
                    return tally
                finding = self.check(seed, index)
                tally.add(finding)
                if finding.outcome.verdict in (Verdict.WRONG, Verdict.FAILED):
                    print(f"{finding.outcome.verdict.capitalize()}: --replay {seed}:{index}", file=sys.stderr)
            if time.monotonic() - reported > SECONDS_BETWEEN_PROGRESS:
                reported = time.monotonic()
                print(f"Seed {seed}. {tally.counts()}", file=sys.stderr)
        return tally

    def check(self, seed: int, index: int, sql: str | None = None) -> Finding:
        """Runs one statement on the tables of `seed`: `sql` if given, or else the seed's statement number `index`."""
        self._load(seed)
        return Finding(seed, index, self._judge.check(sql or str(statement(seed, index))))

    def shrink(self, finding: Finding) -> Finding:
        self._load(finding.seed)
        smallest = finding.outcome

        def has_fault(sql: str) -> bool:
            nonlocal smallest
            outcome = self._judge.check(sql)
            if (outcome.verdict, cause(outcome)) != (smallest.verdict, cause(smallest)):
                return False
            smallest = outcome
            return True

        shrunk(statement(finding.seed, finding.index), has_fault)
        return replace(finding, outcome=smallest)

    def _load(self, seed: int) -> None:
        if seed != self._loaded_seed:
            wanted = tables(seed)
            self._judge.reference.clear()
            self._judge.reference.require(wanted.script)
            self._judge.copy_tables(wanted.layout, wanted.cluster_by)
            self._loaded_seed = seed

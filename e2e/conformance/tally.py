"""The verdicts of a run, and the report on them."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from conformance.judge import Outcome, Verdict
from conformance.replies import Answer

MOST_REFUSED_SHARE = 0.02
MOST_WRONG_KEPT = 500
QUOTED_NAME = re.compile(r".[A-Za-z_]{3,}.")
# Matches the parts that differ between error messages with the same cause: values and generated names.
PARTICULARS = re.compile(r"""(['"`]).*?\1|\b(?:t\d+\.\w+|[a-z]?\d[\d.]*)""")


@dataclass(frozen=True)
class Finding:
    seed: int
    index: int
    outcome: Outcome

    def __str__(self) -> str:
        return f"  --replay {self.seed}:{self.index}\n  {self.outcome}\n"


def cause(outcome: Outcome) -> str:
    """Returns the error message with values and generated names blanked out, or "" if there was no error."""
    reply = outcome.expected if outcome.verdict == Verdict.REJECTED else outcome.found
    if isinstance(reply, Answer):
        return ""
    general = PARTICULARS.sub(lambda match: match[0] if QUOTED_NAME.fullmatch(match[0]) else "…", reply.message)
    return general.partition("\n")[0][:120]


def _length(finding: Finding) -> int:
    return len(finding.outcome.sql)


@dataclass
class Tally:
    verdicts: Counter[Verdict] = field(default_factory=Counter)
    causes: Counter[tuple[Verdict, str]] = field(default_factory=Counter)
    # The shortest statement for each of `causes`.
    examples: dict[tuple[Verdict, str], Finding] = field(default_factory=dict)
    # The shortest statements that got a wrong answer, shortest first.
    wrong: list[Finding] = field(default_factory=list)

    @property
    def compared(self) -> int:
        return self.verdicts.total() - self.verdicts[Verdict.REJECTED]

    @property
    def refused_share(self) -> float:
        return self.verdicts[Verdict.REFUSED] / max(self.compared, 1)

    @property
    def rejected_share(self) -> float:
        return self.verdicts[Verdict.REJECTED] / max(self.verdicts.total(), 1)

    @property
    def has_passed(self) -> bool:
        faults = self.verdicts[Verdict.WRONG] + self.verdicts[Verdict.FAILED]
        return faults == 0 and self.refused_share < MOST_REFUSED_SHARE

    def add(self, finding: Finding) -> None:
        verdict = finding.outcome.verdict
        self.verdicts[verdict] += 1
        if verdict == Verdict.WRONG:
            self._keep_wrong([finding])
        elif verdict != Verdict.AGREED:
            key = (verdict, cause(finding.outcome))
            self.causes[key] += 1
            self._keep_example(key, finding)

    def merge(self, other: "Tally") -> None:
        self.verdicts += other.verdicts
        self.causes += other.causes
        self._keep_wrong(other.wrong)
        for key, finding in other.examples.items():
            self._keep_example(key, finding)

    def counts(self) -> str:
        verdicts = self.verdicts
        return (
            f"Compared: {self.compared:,}. Agreed: {verdicts[Verdict.AGREED]:,}. Wrong: {verdicts[Verdict.WRONG]:,}. "
            f"Failed: {verdicts[Verdict.FAILED]:,}. Refused: {verdicts[Verdict.REFUSED]:,} ({self.refused_share:.2%}). "
            f"Rejected by PostgreSQL besides: {verdicts[Verdict.REJECTED]:,} ({self.rejected_share:.1%} of all)."
        )

    def report(self, most: int, shrink: Callable[[Finding], Finding], with_rejected: bool = False) -> Iterator[str]:
        """Shows up to `most` findings of each verdict."""
        for verdict in [Verdict.REJECTED] * with_rejected + [Verdict.REFUSED, Verdict.FAILED]:
            for key in [key for key, _ in self.causes.most_common() if key[0] == verdict][:most]:
                example = self.examples[key] if verdict == Verdict.REJECTED else shrink(self.examples[key])
                yield f"{verdict.capitalize()} ({self.causes[key]:,}): {key[1]}\n{example}"
        for finding in sorted(map(shrink, self.wrong[:most]), key=_length):
            yield f"Wrong:\n{finding}"
        yield self.counts()

    def _keep_wrong(self, findings: list[Finding]) -> None:
        self.wrong = sorted(self.wrong + findings, key=_length)[:MOST_WRONG_KEPT]

    def _keep_example(self, key: tuple[Verdict, str], finding: Finding) -> None:
        self.examples[key] = min(self.examples.get(key, finding), finding, key=_length)

"""Runs a statement on both systems, and gives a verdict."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from conformance.comparison import are_same, is_representable
from conformance.embedded import Embedded, Layout, Protocol
from conformance.reference import Reference, Table
from conformance.replies import Answer, Failure, Refusal
from conformance.statements import changed_table, is_ordered
from harness.services import scratch_directory


class Verdict(StrEnum):
    AGREED = "agreed"
    # Both systems answer, and the answers differ.
    WRONG = "wrong"
    # PostgreSQL answers, but Eddyline refuses the statement.
    REFUSED = "refused"
    # PostgreSQL refuses the statement, or its answer has a value that Eddyline's types cannot hold.
    REJECTED = "rejected"
    FAILED = "failed"


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    sql: str
    expected: Answer | Refusal
    found: Answer | Refusal | Failure

    def __str__(self) -> str:
        return f"{self.sql}\n    PostgreSQL: {self.expected}\n    Eddyline:   {self.found}"


class Judge:
    """Runs statements on both systems and compares the replies. A DELETE or an UPDATE is undone once it is judged."""

    def __init__(self, reference: Reference, node: Embedded) -> None:
        self.reference = reference
        self._node = node
        self._tables: dict[str, Table] = {}
        self._layout = Layout.LOG
        self._cluster_by: list[str] = []

    def copy_tables(self, layout: Layout, cluster_by: Sequence[str] = ()) -> None:
        """Replaces Eddyline's tables with PostgreSQL's."""
        self._layout = layout
        self._cluster_by = list(cluster_by)
        while self._tables:
            self._node.drop(self._tables.popitem()[0])
        for table in self.reference.tables():
            self._node.create(table, layout, self._cluster_by)
            self._tables[table.name.lower()] = table

    def check(self, sql: str) -> Outcome:
        if (name := changed_table(sql)) in self._tables:
            return self._check_change(sql, self._tables[name])
        return _judged(sql, self.reference.run(sql), self._node.run(sql), is_ordered(sql))

    def _check_change(self, sql: str, table: Table) -> Outcome:
        everything = f'SELECT * FROM "{table.name}"'
        self.reference.require("BEGIN")
        outcome = _judged(sql, self.reference.run(sql), self._node.run(sql), ordered=False)
        if isinstance(outcome.found, Refusal):
            # Eddyline refused the statement, so its table must be unchanged. Undo PostgreSQL's change before comparing.
            self.reference.require("ROLLBACK; BEGIN")
        if outcome.verdict == Verdict.AGREED or isinstance(outcome.found, Refusal):
            after = _judged(sql, self.reference.require(everything), self._node.run(everything), ordered=False)
            if after.verdict not in (Verdict.AGREED, Verdict.REJECTED):
                outcome = after
        self.reference.require("ROLLBACK")
        self._node.drop(table.name)
        self._node.create(table, self._layout, self._cluster_by)
        return outcome


@contextmanager
def open_judge(binary: Path, postgres_url: str, protocol: Protocol = Protocol.HTTP) -> Iterator[Judge]:
    """Yields a `Judge` with a new PostgreSQL database and a new Eddyline node."""
    with ExitStack() as stack:
        directory = scratch_directory()
        stack.callback(shutil.rmtree, directory)
        reference = stack.enter_context(closing(Reference(postgres_url)))
        yield Judge(reference, stack.enter_context(closing(Embedded(binary, directory, protocol))))


def _judged(sql: str, expected: Answer | Refusal, found: Answer | Refusal | Failure, ordered: bool) -> Outcome:
    if isinstance(found, Failure):
        verdict = Verdict.FAILED
    elif isinstance(expected, Refusal) or not is_representable(expected):
        verdict = Verdict.REJECTED
    elif isinstance(found, Refusal):
        verdict = Verdict.REFUSED
    else:
        verdict = Verdict.AGREED if are_same(expected, found, ordered) else Verdict.WRONG
    return Outcome(verdict, sql, expected, found)

"""Runs a file of cases."""

from pathlib import Path

from conformance.cases.script import Statement, statements
from conformance.embedded import Layout
from conformance.judge import Judge, Outcome, Verdict
from conformance.replies import Refusal

FILES = sorted(Path(__file__).parent.glob("*.sql"))


def mismatches(judge: Judge, path: Path) -> list[str]:
    """Runs the file's cases twice, with the rows in the log and then in Parquet files. Returns the mismatches."""
    layouts: dict[tuple[int, str], list[Layout]] = {}
    for layout in (Layout.LOG, Layout.FILES):
        for mismatch in _run(judge, path, layout):
            layouts.setdefault(mismatch, []).append(layout)
    return [f"{path.name}:{line} ({', '.join(where)}): {text}" for (line, text), where in layouts.items()]


def _run(judge: Judge, path: Path, layout: Layout) -> list[tuple[int, str]]:
    judge.reference.clear()
    is_copied = False
    found = []
    for statement in statements(path):
        if statement.is_setup:
            judge.reference.require(statement.sql)
            is_copied = False
            continue
        if not is_copied:
            judge.copy_tables(layout)
            is_copied = True
        outcome = judge.check(statement.sql)
        if complaint := _complaint(statement, outcome):
            found.append((statement.line, f"{complaint}\n  {outcome}"))
    return found


def _complaint(statement: Statement, outcome: Outcome) -> str | None:
    if outcome.verdict == Verdict.FAILED:
        return "failed"
    if (words := statement.refused_with) is not None:
        is_refused = isinstance(outcome.found, Refusal) and words.lower() in outcome.found.message.lower()
        return None if is_refused else f'must be refused with "{words}"'
    if outcome.verdict == Verdict.REJECTED:
        return None if isinstance(outcome.found, Refusal) else "must be an error"
    return None if outcome.verdict == Verdict.AGREED else str(outcome.verdict)

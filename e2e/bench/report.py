"""Formats figures as Markdown, and prints progress messages to standard error."""

import sys
from collections.abc import Iterable, Sequence

from bench.section import Target

MB = 10**6
MIB = 2**20


def verdicts(checked: Iterable[Target]) -> str:
    rows = ([target.claim, target.measured, "met" if target.met else "**missed**"] for target in checked)
    return table(["Target", "Measured", "Result"], rows, "---")


def progress(message: str) -> None:
    print(message, file=sys.stderr)


def table(header: Sequence[str], rows: Iterable[Sequence[str]], rule: str) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, [rule] * len(header), *rows))


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1_000:,.1f} ms"


def megabytes(size: float) -> str:
    return f"{size / MB:,.3f} MB"

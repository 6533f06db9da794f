"""The targets, and the figures as Markdown."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from bench import machine
from bench.comparison import EAGER, QUERY, Comparison
from bench.eddyline import Load

MB = 10**6
MIB = 2**20


@dataclass(frozen=True)
class Target:
    claim: str
    measured: str
    met: bool


def targets(load: Load, top_3: Comparison) -> list[Target]:
    peak_bytes = load.peak_resident_bytes
    return [
        Target("The top 3 reads under 1 MB", megabytes(top_3.bytes_read), top_3.bytes_read < MB),
        Target("The top 3 is at least 3 times faster than ClickHouse", f"{top_3.speed_up:.2f}x", top_3.speed_up >= 3),
        Target("The server stays under 1 GiB while loading", f"{peak_bytes / MIB:,.0f} MiB", peak_bytes < 1_024 * MIB),
    ]


def timings(comparisons: Iterable[Comparison]) -> str:
    header = ["n", "Runs", "Eddyline", "ClickHouse", "Speed-up", "bytesRead", "Eager", "Lazy gain", "Eager bytesRead"]
    rows = (
        [
            f"{each.limit:,}",
            str(each.runs),
            _milliseconds(each.seconds),
            _milliseconds(each.clickhouse_seconds),
            f"{each.speed_up:.2f}x",
            megabytes(each.bytes_read),
            _milliseconds(each.eager_seconds),
            f"{each.eager_seconds / each.seconds:.2f}x",
            megabytes(each.eager_bytes_read),
        ]
        for each in comparisons
    )
    return (
        f"`{QUERY.format(limit='n')}`\n\n{table(header, rows, '--:')}\n\n"
        "Medians of warm, interleaved runs: Eddyline over HTTP, ClickHouse in process, both returning JSON.\n"
        f"Eager is one run of Eddyline with `{EAGER}`.\n"
        "The answers agree, up to ties."
    )


def verdicts(checked: Iterable[Target]) -> str:
    rows = ([target.claim, target.measured, "met" if target.met else "**missed**"] for target in checked)
    return table(["Target", "Measured", "Result"], rows, "---")


def conditions(load: Load, clickhouse_bytes: int, versions: Iterable[str]) -> str:
    return (
        f"- Load: {load.rows:,} rows in {load.load_seconds:.1f} s, then {load.optimize_seconds:.1f} s to optimize\n"
        f"- Stored: {load.stored_bytes / MB:,.0f} MB in Eddyline, {clickhouse_bytes / MB:,.0f} MB in ClickHouse\n"
        f"- Versions: {', '.join(versions)}\n"
        f"- Hardware: {machine.hardware()}"
    )


def progress(message: str) -> None:
    print(message, file=sys.stderr)


def table(header: Sequence[str], rows: Iterable[Sequence[str]], rule: str) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, [rule] * len(header), *rows))


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1_000:,.1f} ms"


def megabytes(size: float) -> str:
    return f"{size / MB:,.3f} MB"

"""The report and the targets of a suite that runs beside ClickHouse and DuckDB."""

from collections.abc import Mapping, Sequence
from statistics import geometric_mean

from bench import duck, report, timing
from bench.comparison import Result
from bench.dialects import CLICKHOUSE, DUCKDB, EDDYLINE
from bench.query import DRAWS
from bench.report import megabytes, milliseconds
from bench.section import Setup, Target

PEERS = (CLICKHOUSE, DUCKDB)

METHOD = f"""\
Medians of {timing.LEAST_RUNS} to {timing.MOST_RUNS} warm runs, in which the engines take turns. No results are cached.
A query marked † has {timing.LEAST_VARIED_RUNS} to {DRAWS - 1} runs with changing constants, the same for all engines.
Eddyline's first run, which `bytesRead` is from, is on a new server, with the files in the page cache.
Eddyline is timed over HTTP and ClickHouse in process, both returning JSON. DuckDB runs in process on its own format,
within {duck.MEMORY_LIMIT} of memory, and returns Arrow, which is less work than JSON. Each peer's best time counts.
ClickHouse runs at its defaults, on Eddyline's Parquet files, and for a Top-N with minmax indexes on the sort columns.
DuckDB runs at its defaults, and for a Top-N with `late_materialization_max_rows` above every LIMIT.
The answers, fetched as Arrow before and after the timed runs, agree with DuckDB's."""


def markdown(setup: Setup, results: Sequence[Result]) -> str:
    if setup.peers:
        return f"{_peer_table(results)}\n\n{METHOD}"
    return f"{_own_table(results)}\n\nOver HTTP, returning JSON. Without peers, the answers are not checked."


def mean_targets(subject: str, results: Sequence[Result], least_speed_ups: Mapping[str, float]) -> list[Target]:
    targets = []
    for peer, least in least_speed_ups.items():
        mean = _mean_speed_up(results, peer)
        claim = f"{subject} are at least {least:g} times as fast as in {peer}, by geometric mean"
        targets.append(Target(claim, f"{mean:.2f}x", mean >= least))
    return targets


def slowest_target(claim: str, results: Sequence[Result], peers: Sequence[str], most_ratio: float) -> Target:
    """No query may take more than `most_ratio` times the time of the fastest of `peers`."""
    ratios = {result.query.name: max(1 / result.speed_up(peer) for peer in peers) for result in results}
    worst = max(ratios, key=ratios.__getitem__)
    return Target(claim, f"{ratios[worst]:.2f}x its time ({worst})", ratios[worst] <= most_ratio)


def _mean_speed_up(results: Sequence[Result], peer: str) -> float:
    return geometric_mean(result.speed_up(peer) for result in results)


def _peer_table(results: Sequence[Result]) -> str:
    header = ["Query", "First run", EDDYLINE, *PEERS, *(f"Speed-up on {peer}" for peer in PEERS)]
    rows = [
        [
            *_means(_label(result), [result]),
            result.timings[CLICKHOUSE].variant,
            megabytes(result.usage.bytes_read),
            f"{result.timings[EDDYLINE].rows:,}",
        ]
        for result in results
    ]
    groups = {"**Geometric mean**": results}
    varied = [result for result in results if result.query.varies]
    if 0 < len(varied) < len(results):
        groups |= {"Without †": [result for result in results if not result.query.varies], "With †": varied}
    rows += ([*_means(label, group), "", "", ""] for label, group in groups.items())
    return report.table([*header, "ClickHouse's best", "bytesRead", "Rows"], rows, "--:")


def _means(label: str, results: Sequence[Result]) -> list[str]:
    warm = (geometric_mean(result.timings[engine].seconds for result in results) for engine in (EDDYLINE, *PEERS))
    return [
        label,
        milliseconds(geometric_mean(result.first_seconds for result in results)),
        *map(milliseconds, warm),
        *(f"{_mean_speed_up(results, peer):.2f}x" for peer in PEERS),
    ]


def _own_table(results: Sequence[Result]) -> str:
    rows = (
        [
            _label(result),
            milliseconds(result.first_seconds),
            milliseconds(result.timings[EDDYLINE].seconds),
            str(result.timings[EDDYLINE].runs),
            megabytes(result.usage.bytes_read),
            megabytes(result.usage.peak_memory_bytes),
        ]
        for result in results
    )
    return report.table(["Query", "First run", "Warm median", "Runs", "bytesRead", "Query memory"], rows, "--:")


def _label(result: Result) -> str:
    return f"{result.query.name}{' †' if result.query.varies else ''}"

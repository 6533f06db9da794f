"""Scans and aggregates without a LIMIT: what Eddyline's reader and small pages cost beside stock DataFusion."""

from collections.abc import Mapping
from contextlib import ExitStack
from itertools import zip_longest

import pyarrow as pa

from bench import clickhouse, duck, report, served, texts, timing
from bench.answers import BenchmarkError
from bench.report import milliseconds, progress
from bench.section import Section, Setup, Target
from bench.stock_datafusion import DataFusion
from bench.timing import Contender, Timing, Variant

TITLE = "Scans and aggregates"
MOST_RATIO = 1.2

# The results are ordered and have no floats, so all engines must return exactly the same rows. Each filter matches in
# nearly every granule, so that no engine gains from a condition cache.
QUERIES = {
    "filtered_sum": "SELECT count(*), sum(helpful_votes) FROM {reviews} WHERE star_rating >= 4 AND verified_purchase",
    "few_groups": "SELECT product_category, count(*), sum(star_rating), max(helpful_votes) FROM {reviews} "
    "GROUP BY product_category ORDER BY product_category",
    "distinct": "SELECT count(DISTINCT customer_id) FROM {reviews}",
    "substring": "SELECT count(*) FROM {reviews} WHERE product_title LIKE '%tea%'",
    "many_groups": "SELECT counter_id, count(*), sum(n2), sum(n6), max(event_time) FROM {hits} WHERE s4 <> s5 "
    "GROUP BY counter_id ORDER BY counter_id",
}

METHOD = """\
Medians of warm runs, in which the engines take turns. DataFusion reads Eddyline's Parquet files with its own reader.
It and DuckDB return Arrow in process, ClickHouse returns JSON in process, and Eddyline returns JSON over HTTP.
ClickHouse's time is the better of its own format and Eddyline's files. The answers are equal."""


def run(setup: Setup) -> Section:
    names = [name for name in QUERIES if not setup.queries or name in setup.queries]
    if not names:
        return Section(TITLE, "None of its queries was chosen.")
    with ExitStack() as stack:
        ours = stack.enter_context(served.started(setup, served.JSON))
        engines: dict[str, Mapping[str, Variant]] = {"Eddyline": {"HTTP": ours}}
        if setup.peers:
            variants = stack.enter_context(clickhouse.variants(setup, ours.parquet_files))
            engines["DataFusion"] = {clickhouse.PARQUET: DataFusion(ours.parquet_files)}
            engines["ClickHouse"] = {name: variants[name] for name in (clickhouse.DEFAULTS, clickhouse.PARQUET)}
            engines["DuckDB"] = {"own format": stack.enter_context(duck.opened(setup))}
        results = {name: _time(name, engines) for name in names}

    header = ["Query", *engines]
    rows = {name: [name, *(milliseconds(results[name][engine].seconds) for engine in engines)] for name in names}
    if not setup.peers:
        return Section(TITLE, f"{report.table(header, rows.values(), '--:')}\n\nThe answers are not checked.")

    ratios = {name: times["Eddyline"].seconds / times["DataFusion"].seconds for name, times in results.items()}
    compared = ([*rows[name], f"{ratios[name]:.2f}x"] for name in names)
    table = report.table([*header, "Time against DataFusion"], compared, "--:")
    statements = "\n".join(f"- {name}: `{QUERIES[name].format(reviews='reviews', hits='hits')}`" for name in names)
    worst = max(names, key=ratios.__getitem__)
    claim = f"No scan takes over {MOST_RATIO} times as long as in stock DataFusion"
    target = Target(claim, f"{ratios[worst]:.2f}x ({worst})", ratios[worst] <= MOST_RATIO)
    return Section(TITLE, f"{table}\n\n{statements}\n\n{METHOD}", [target])


def _time(name: str, engines: Mapping[str, Mapping[str, Variant]]) -> dict[str, Timing]:
    answers: dict[str, list[str]] = {}

    def check(engine: str, answer: pa.Table) -> None:
        answers[engine] = texts.lines(answer)
        first = next(iter(answers))
        for row, expected in zip_longest(answers[engine], answers[first]):
            if row != expected:
                raise BenchmarkError(f"{name}: {engine} has the row {row!r} where {first} has {expected!r}")

    timings = timing.race({engine: Contender(QUERIES[name], variants) for engine, variants in engines.items()}, check)
    progress(f"{name}: {', '.join(f'{engine} {milliseconds(time.seconds)}' for engine, time in timings.items())}")
    return timings

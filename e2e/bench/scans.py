"""Scans and aggregates without a LIMIT: what Eddyline's reader and small pages cost beside stock DataFusion."""

from bench import comparison, report, speed_ups, tables
from bench.dialects import CLICKHOUSE, DATAFUSION, DUCKDB, EDDYLINE
from bench.query import Statement
from bench.report import milliseconds
from bench.section import Section, Setup

TITLE = "Scans and aggregates"
MOST_RATIO = 1.2

# The results are ordered and have no floats, so they must be equal. Each filter matches in nearly every granule, so
# that remembering where it did not helps no engine.
_TEXTS = {
    "filtered_sum": "SELECT count(*), sum(helpful_votes) FROM {reviews} WHERE star_rating >= 4 AND verified_purchase",
    "few_groups": "SELECT product_category, count(*), sum(star_rating), max(helpful_votes) FROM {reviews} "
    "GROUP BY product_category ORDER BY product_category",
    "distinct": "SELECT count(DISTINCT customer_id) FROM {reviews}",
    "substring": "SELECT count(*) FROM {reviews} WHERE product_title LIKE '%tea%'",
    "many_groups": "SELECT counter_id, count(*), sum(n2), sum(n6), max(event_time) FROM {hits} WHERE s4 <> s5 "
    "GROUP BY counter_id ORDER BY counter_id",
}
QUERIES = [Statement(name, text) for name, text in _TEXTS.items()]

METHOD = """\
Medians of warm runs, in which the engines take turns. DataFusion reads Eddyline's Parquet files with its own reader.
It and DuckDB return Arrow in process, ClickHouse returns JSON in process, and Eddyline returns JSON over HTTP.
ClickHouse's time is the better of its own format and Eddyline's files. The answers are equal."""


def run(setup: Setup) -> Section:
    queries = setup.chosen(QUERIES)
    results = comparison.with_peers(setup, queries, with_datafusion=True)
    if not setup.peers:
        return Section(TITLE, speed_ups.markdown(setup, results))
    engines = (EDDYLINE, DATAFUSION, CLICKHOUSE, DUCKDB)
    rows = (
        [
            result.query.name,
            *(milliseconds(result.timings[engine].seconds) for engine in engines),
            f"{1 / result.speed_up(DATAFUSION):.2f}x",
        ]
        for result in results
    )
    table = report.table(["Query", *engines, "Time against DataFusion"], rows, "--:")
    statements = "\n".join(f"- {query.name}: `{tables.named(query.text)}`" for query in queries)
    claim = f"No scan takes over {MOST_RATIO} times as long as in stock DataFusion"
    target = speed_ups.slowest_target(claim, results, [DATAFUSION], MOST_RATIO)
    return Section(TITLE, f"{table}\n\n{statements}\n\n{METHOD}", [target])

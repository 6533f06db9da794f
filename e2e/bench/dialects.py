"""The engines' names, and how the peers spell what a query says in PostgreSQL's SQL."""

import re

EDDYLINE = "Eddyline"
CLICKHOUSE = "ClickHouse"
DUCKDB = "DuckDB"
DATAFUSION = "DataFusion"

_INSTANT = r"TIMESTAMPTZ '([^']+)\+00'"
_PERCENTILE = r"percentile_cont\(([\d.]+)\) WITHIN GROUP \(ORDER BY (\w+)\)"
_MATCH = r"(\w+) ~ ('[^']+')"

# For each peer, patterns and their replacements.
_SPELLINGS = {
    CLICKHOUSE: {
        _INSTANT: r"toDateTime64('\1', 6, 'UTC')",
        _PERCENTILE: r"quantileExactInclusive(\1)(\2)",
        _MATCH: r"match(\1, \2)",
        r"date_trunc\('minute', ": "toStartOfMinute(",
        r"date_trunc\('hour', ": "toStartOfHour(",
        r"date_trunc\('day', ": "toStartOfDay(",
        r"extract\(hour FROM ": "toHour(",
        r"extract\(isodow FROM ": "toDayOfWeek(",
        r"(\w+) ->> ('\w+')": r"JSONExtractString(\1, \2)",
        r"count\(\*\) FILTER \(WHERE ": "countIf(",
        r"count\(DISTINCT ": "uniqExact(",
        r"octet_length\(": "length(",
        r"regexp_replace\(": "replaceRegexpOne(",
    },
    DUCKDB: {
        _INSTANT: r"TIMESTAMP '\1'",
        _PERCENTILE: r"quantile_cont(\2, \1)",
        # Its `~` must match the whole text.
        _MATCH: r"regexp_matches(\1, \2)",
        r"octet_length\(": "strlen(",
    },
}


def translate(sql: str, engine: str) -> str:
    """Any engine but ClickHouse and DuckDB gets the text as it is."""
    for pattern, replacement in _SPELLINGS.get(engine, {}).items():
        sql = re.sub(pattern, replacement, sql)
    return sql

"""Web-analytics aggregates on `hits`: Eddyline beside ClickHouse and DuckDB."""

from bench import comparison, speed_ups
from bench.dialects import CLICKHOUSE, DUCKDB
from bench.query import Statement
from bench.section import Section, Setup

LEAST_SPEED_UPS = {CLICKHOUSE: 0.8, DUCKDB: 1.2}

SECOND_WEEK = "event_time >= TIMESTAMPTZ '2013-07-08 00:00:00+00' AND event_time < TIMESTAMPTZ '2013-07-15 00:00:00+00'"

# `n0` has 10 values, `n1` 100, and so on up to `n6`, which has over a million and stands for a visitor. Then it starts
# over with `n7`. `s0` to `s3` are paths, most of them unique, and the later text columns are 400 labels.
# Every ORDER BY ends with the keys of the groups, which leaves no ties.
_TEXTS = {
    # Totals.
    "nonzero_count": "SELECT count(*) FROM {hits} WHERE n1 <> 0",
    "totals": "SELECT count(*), sum(n2), avg(n3), avg(n6) FROM {hits}",
    "extremes": "SELECT min(event_time), max(event_time), min(n5), max(n5), max(n13) FROM {hits}",
    "text_extremes": "SELECT min(s1), max(s1), min(s6), max(s6) FROM {hits}",
    "many_sums": f"SELECT {', '.join(f'sum(n{number})' for number in range(40))} FROM {{hits}}",
    "computed_sums": "SELECT sum(n2 * n1), sum(n4 - n3), sum(CASE WHEN n0 = 0 THEN n5 ELSE 0 END) FROM {hits}",
    # Distinct counts.
    "visitors": "SELECT count(DISTINCT n6) FROM {hits}",
    "distinct_paths": "SELECT count(DISTINCT s0) FROM {hits}",
    "several_distincts": "SELECT count(DISTINCT counter_id), count(DISTINCT n4), count(DISTINCT s7) FROM {hits}",
    "visitors_by_region": "SELECT n2, count(DISTINCT n6) AS visitors FROM {hits} "
    "GROUP BY n2 ORDER BY visitors DESC, n2 LIMIT 10",
    "label_summary": "SELECT s4, count(*) AS views, sum(n3), avg(n9), count(DISTINCT n5) FROM {hits} "
    "GROUP BY s4 ORDER BY views DESC, s4 LIMIT 20",
    # Few groups.
    "small_key": "SELECT n0, count(*), max(n4) FROM {hits} GROUP BY n0 ORDER BY n0",
    "label_pairs": "SELECT s5, s6, count(*) AS views FROM {hits} GROUP BY s5, s6 ORDER BY views DESC, s5, s6 LIMIT 25",
    "three_keys": "SELECT n0, n1, s8, count(*) AS views, sum(n10) FROM {hits} "
    "GROUP BY n0, n1, s8 ORDER BY views DESC, n0, n1, s8 LIMIT 25",
    "funnel": "SELECT n7, count(*) FILTER (WHERE n1 > 5) AS opened, count(*) FILTER (WHERE n1 > 5 AND n8 > 50) AS paid "
    "FROM {hits} GROUP BY n7 ORDER BY n7",
    "computed_key": "SELECT n4 % 100 AS cohort, count(*), avg(n3) FROM {hits} GROUP BY cohort ORDER BY cohort",
    # A million groups or more.
    "top_visitors": "SELECT n6, count(*) AS views FROM {hits} GROUP BY n6 ORDER BY views DESC, n6 LIMIT 10",
    "top_paths": "SELECT s0, count(*) AS views FROM {hits} GROUP BY s0 ORDER BY views DESC, s0 LIMIT 10",
    "visitor_labels": "SELECT n6, s9, count(*) AS views FROM {hits} "
    "GROUP BY n6, s9 ORDER BY views DESC, n6, s9 LIMIT 10",
    "unique_keys": "SELECT watch_id, n5, sum(n4) AS total, avg(n2) FROM {hits} "
    "GROUP BY watch_id, n5 ORDER BY total DESC, watch_id, n5 LIMIT 10",
    "first_groups": "SELECT n13, count(*), sum(n1) FROM {hits} GROUP BY n13 ORDER BY n13 LIMIT 20",
    "last_seen": "SELECT n6, max(event_time) AS seen FROM {hits} GROUP BY n6 ORDER BY seen DESC, n6 LIMIT 20",
    "returning_visitors": "SELECT count(*) FROM (SELECT n6 FROM {hits} GROUP BY n6 HAVING count(*) > 2) AS regulars",
    # Text.
    "path_search": "SELECT count(*) FROM {hits} WHERE s0 LIKE '%tea%'",
    "prefix_search": "SELECT s10, count(*) AS views, min(s2) FROM {hits} WHERE s2 LIKE 'to%' AND s1 NOT LIKE '%ee%' "
    "GROUP BY s10 ORDER BY views DESC, s10 LIMIT 10",
    "caseless_search": "SELECT count(*), count(DISTINCT counter_id) FROM {hits} WHERE s3 ILIKE '%/SE%'",
    "regex_filter": "SELECT count(*) FROM {hits} WHERE s1 ~ '/t[aeiou]+n[a-z]*/'",
    "regex_key": r"SELECT regexp_replace(s2, '^([a-z]+)/.*$', '\1') AS folder, count(*) AS views FROM {hits} "
    "GROUP BY folder HAVING count(*) > 10 ORDER BY views DESC, folder LIMIT 25",
    "long_paths": "SELECT counter_id, avg(octet_length(s3)), sum(octet_length(s3)) AS size FROM {hits} "
    "GROUP BY counter_id HAVING count(*) > 100 ORDER BY size DESC, counter_id LIMIT 25",
    # Time.
    "daily_visitors": "SELECT date_trunc('day', event_time) AS bucket, count(*), count(DISTINCT n6) FROM {hits} "
    "GROUP BY bucket ORDER BY bucket",
    "busiest_minutes": "SELECT date_trunc('minute', event_time) AS bucket, count(*) AS views FROM {hits} "
    "GROUP BY bucket ORDER BY views DESC, bucket LIMIT 10",
    "weekly_rhythm": "SELECT extract(isodow FROM event_time) AS day_of_week, "
    "extract(hour FROM event_time) AS hour_of_day, count(*) FROM {hits} "
    "GROUP BY day_of_week, hour_of_day ORDER BY day_of_week, hour_of_day",
    # The report of a few counters, which the table is sorted by.
    "counter_hours": "SELECT date_trunc('hour', event_time) AS bucket, count(*), sum(n3) FROM {hits} "
    f"WHERE counter_id = 0 AND {SECOND_WEEK} GROUP BY bucket ORDER BY bucket",
    "counter_paths": "SELECT s0, count(*) AS views FROM {hits} WHERE counter_id IN (1, 2, 3, 5, 8) AND n0 < 5 "
    "GROUP BY s0 ORDER BY views DESC, s0 LIMIT 10 OFFSET 100",
}
QUERIES = [Statement(name, text) for name, text in _TEXTS.items()]


def run(setup: Setup) -> Section:
    results = comparison.with_peers(setup, setup.chosen(QUERIES))
    is_complete = setup.peers and len(results) == len(QUERIES)
    targets = speed_ups.mean_targets("The web-analytics aggregates", results, LEAST_SPEED_UPS) if is_complete else []
    return Section("Web analytics", speed_ups.markdown(setup, results), targets)

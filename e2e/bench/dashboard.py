"""What a dashboard and an engineer on call ask of `logs`: Eddyline beside ClickHouse and DuckDB."""

from datetime import datetime, timedelta

from bench import comparison, logs, speed_ups, tables
from bench.dialects import CLICKHOUSE, DUCKDB
from bench.query import DRAWS, Draw, Statement
from bench.section import Section, Setup

LEAST_SPEED_UPS = {CLICKHOUSE: 2.5, DUCKDB: 2.5}
MOST_RATIO = 1.5

IN_WINDOW = "ts >= $since AND ts < $until"


def _day(draw: Draw) -> dict[str, datetime]:
    until = logs.END - timedelta(days=draw.number % logs.DAYS)
    return {"since": until - timedelta(days=1), "until": until}


def _hour(draw: Draw) -> dict[str, datetime]:
    until = logs.END - timedelta(hours=draw.number)
    return {"since": until - timedelta(hours=1), "until": until}


def _trace(draw: Draw) -> dict[str, str]:
    return {"trace": logs.trace_near(round(tables.LOG_ROWS * draw.scale * draw.number / DRAWS))}


SERVICE_COUNT = Statement(
    "service_count",
    "SELECT count(*) FROM {logs} WHERE service = $service AND level <> 'debug'",
    # Each has about 3% of the rows.
    constants=lambda draw: {"service": draw.pick(logs.SERVICES[5:10])},
)
LATEST_ERRORS = Statement(
    "latest_errors",
    "SELECT * FROM {logs} WHERE level = 'error' AND ts < $until ORDER BY ts DESC LIMIT 100",
    constants=_hour,
)
SLOWEST_REQUESTS = Statement("slowest_requests", "SELECT * FROM {logs} ORDER BY duration_ms DESC, ts LIMIT 100")

QUERIES = [
    Statement(
        "hourly_volume",
        "SELECT date_trunc('hour', ts) AS bucket, level, count(*) AS lines FROM {logs} "
        "GROUP BY bucket, level ORDER BY bucket, level",
    ),
    Statement(
        "errors_by_minute",
        f"SELECT date_trunc('minute', ts) AS bucket, count(*) AS errors FROM {{logs}} "
        f"WHERE level = 'error' AND {IN_WINDOW} GROUP BY bucket ORDER BY bucket",
        constants=_day,
    ),
    Statement(
        "failing_services",
        "SELECT service, count(*) AS failures FROM {logs} WHERE status >= 500 "
        "GROUP BY service ORDER BY failures DESC, service LIMIT 10",
    ),
    Statement(
        "host_traffic",
        "SELECT host, sum(bytes) AS traffic, max(duration_ms) AS slowest FROM {logs} "
        "GROUP BY host ORDER BY traffic DESC, host LIMIT 20",
    ),
    Statement(
        "service_p95",
        "SELECT service, percentile_cont(0.95) WITHIN GROUP (ORDER BY duration_ms) AS p95 "
        f"FROM {{logs}} WHERE {IN_WINDOW} GROUP BY service ORDER BY service",
        constants=_day,
    ),
    Statement("distinct_users", "SELECT count(DISTINCT user_id) FROM {logs}"),
    SERVICE_COUNT,
    Statement("substring_count", "SELECT count(*) FROM {logs} WHERE message LIKE '%connection reset%'"),
    Statement(
        "json_field",
        f"SELECT attributes ->> 'region' AS region, count(*) AS lines FROM {{logs}} WHERE {IN_WINDOW} "
        "GROUP BY region ORDER BY region",
        constants=_day,
    ),
    Statement(
        "common_messages",
        f"SELECT message, count(*) AS lines FROM {{logs}} WHERE {IN_WINDOW} "
        "GROUP BY message ORDER BY lines DESC, message LIMIT 10",
        constants=_hour,
    ),
    Statement("one_trace", "SELECT * FROM {logs} WHERE trace_id = $trace ORDER BY ts", constants=_trace),
    LATEST_ERRORS,
    Statement("rare_word", "SELECT * FROM {logs} WHERE message LIKE '%deadlock%' ORDER BY ts DESC LIMIT 100"),
    SLOWEST_REQUESTS,
]

NOTE = "The table has no hint, index or projection in Eddyline. Percentiles and distinct counts are exact everywhere."


def run(setup: Setup) -> Section:
    results = comparison.with_peers(setup, setup.chosen(QUERIES))
    targets = []
    if setup.peers:
        claim = f"No dashboard query takes over {MOST_RATIO} times as long as in the better peer"
        targets.append(speed_ups.slowest_target(claim, results, speed_ups.PEERS, MOST_RATIO))
        if len(results) == len(QUERIES):
            targets += speed_ups.mean_targets("The dashboard queries", results, LEAST_SPEED_UPS)
    return Section("A dashboard of logs", f"{speed_ups.markdown(setup, results)}\n{NOTE}", targets)

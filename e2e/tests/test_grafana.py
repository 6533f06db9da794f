"""Statements of each kind that Grafana's PostgreSQL source sends get PostgreSQL's answers, by the simple protocol."""

import json
import re

import pytest

from harness.client import Client
from harness.manual import ROOT
from harness.node import Node
from harness.sql_clients import Connection, rows

RANGE = "'2026-03-02T00:00:00Z' AND '2026-03-02T05:59:59.999Z'"
DAY = """INSERT INTO logs SELECT timestamptz '2026-03-0{}' + n * interval '1 minute',
    CASE WHEN n % 7 = 0 THEN 'error' ELSE 'info' END, 'message ' || n % 7 FROM generate_series(0, 1439) n"""
PATH = "string_to_array(current_setting('search_path'), ',')"
ON_SEARCH_PATH = f"""quote_ident(table_schema) IN (
    SELECT CASE WHEN trim(path[n]) <> '"$user"' THEN trim(path[n]) ELSE user END
    FROM generate_series(array_lower({PATH}, 1), array_upper({PATH}, 1)) n, {PATH} path)"""
TABLES = f"""SELECT CASE WHEN {ON_SEARCH_PATH} THEN quote_ident(table_name)
    ELSE quote_ident(table_schema) || '.' || quote_ident(table_name) END AS "table"
    FROM information_schema.tables WHERE quote_ident(table_schema) NOT IN ('information_schema', 'pg_catalog', 'system')
    ORDER BY CASE WHEN {ON_SEARCH_PATH} THEN 0 ELSE 1 END, 1"""
COLUMNS = f"""SELECT quote_ident(column_name) AS "column", data_type AS "type" FROM information_schema.columns
    WHERE CASE WHEN array_length(parse_ident('{{0}}'), 1) = 2
        THEN quote_ident(table_schema) = (parse_ident('{{0}}'))[1]
            AND quote_ident(table_name) = (parse_ident('{{0}}'))[2]
        ELSE quote_ident(table_name) = '{{0}}' AND {ON_SEARCH_PATH} END ORDER BY ordinal_position"""
LATEST = f"SELECT at AS time, level, message FROM logs WHERE at BETWEEN {RANGE} ORDER BY at DESC LIMIT 100"


def expanded(sql: str) -> str:
    """Fills in Grafana's macros and the dashboard's variables."""
    sql = re.sub(r"\$__timeFilter\((\w+)\)", rf"\1 BETWEEN {RANGE}", sql)
    sql = re.sub(r"\$__timeGroupAlias\((\w+), .*?\)", r'floor(extract(epoch from \1)/600)*600 AS "time"', sql)
    return sql.replace("${level:sqlstring}", "'error','info'")


DASHBOARD = json.loads((ROOT / "charts/eddyline/examples/eddyline-logs.json").read_text())
OF_DASHBOARD = [target["rawSql"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
OF_DASHBOARD += [variable["query"] for variable in DASHBOARD["templating"]["list"] if variable["type"] == "query"]


@pytest.fixture
def logs(sql_node: Node, ours: Connection, theirs: Connection) -> None:
    for connection in (ours, theirs):
        connection.execute("CREATE TABLE logs (at timestamptz, level text, message text)")
        connection.execute('CREATE TABLE "Other" (n int, x real, exact numeric(5,2), tags text[], extra jsonb)')
        for day in (1, 2, 3):
            connection.execute(DAY.format(day))
    Client(sql_node.url).optimize("logs")


@pytest.mark.usefixtures("logs")
def test_each_statement_gets_the_answer_of_postgresql(ours: Connection, theirs: Connection) -> None:
    for sql in [
        "SELECT extversion FROM pg_extension WHERE extname = 'timescaledb'",
        "SELECT current_setting('server_version_num')::int / 100 >= 1700 AS version",
        TABLES,
        COLUMNS.format("logs"),
        COLUMNS.format("public.logs"),
        COLUMNS.format('"Other"'),
        LATEST,
        f'SELECT extract(epoch from at) AS "time", level AS metric FROM logs WHERE at BETWEEN {RANGE} ORDER BY 1',
        *map(expanded, OF_DASHBOARD),
    ]:
        found, expected = ours.execute(sql), theirs.execute(sql)
        assert [it.name for it in found.description] == [it.name for it in expected.description], sql
        assert (found.fetchall(), found.statusmessage) == (expected.fetchall(), expected.statusmessage), sql


def test_a_comment_alone_checks_the_health(ours: Connection, theirs: Connection) -> None:
    assert ours.pgconn.exec_(b"-- ping").status == theirs.pgconn.exec_(b"-- ping").status


@pytest.mark.usefixtures("logs")
def test_the_time_filter_prunes_and_the_latest_rows_are_lazy(ours: Connection) -> None:
    assert any(
        line.startswith("Lazily read columns") and "message" in line for (line,) in rows(ours, f"EXPLAIN {LATEST}")
    )
    later = RANGE.replace("03-02", "04-02")
    plan = str(rows(ours, f"EXPLAIN ANALYZE SELECT max(message) FROM logs WHERE at BETWEEN {later}"))
    assert "4320 rows, 0 read; skipped by file_zones 4320" in plan

"""The functions that PostgreSQL lacks get DuckDB's answers, and the manual lists the functions that there are."""

import os
import re
from itertools import groupby

import duckdb
import pytest

from harness.client import Client, refusal
from harness.manual import PAGES, ROOT
from harness.node import Node
from harness.sql_clients import Connection, rows

SETUP = [
    "CREATE TABLE events (id bigint, at_time timestamptz, host text, ms int, message text)",
    """INSERT INTO events VALUES
        (1, '1969-12-28 23:59:59Z', 'a', 5, 'id=42 took 7'), (2, '2026-03-08 06:59:30Z', 'a', 90, 'no id'),
        (3, '2026-03-08 07:00:00Z', 'b', NULL, ''), (4, '2026-03-31 23:30:00Z', 'a', -3, NULL),
        (5, '2026-11-01 05:30:00Z', NULL, 7, 'id=1'), (6, NULL, 'b', 11, 'é=3')""",
    "CREATE TABLE deploys (at_time timestamptz, host text, version int)",
    """INSERT INTO deploys VALUES ('2026-03-08 07:00:00Z', 'a', 2), ('2026-01-01 00:00:00Z', 'a', 1),
        ('2026-03-08 07:00:00Z', 'b', 3), (NULL, 'b', 4), ('2020-01-01 00:00:00Z', NULL, 5)""",
]
WIDTHS = ["15 minutes", "7 hours", "1 day", "1 week", "1 month", "5 months", "1 year"]
UNITS = ["second", "minute", "hour", "day", "week", "month", "quarter", "year"]
STATEMENTS = [
    "SELECT host, count_if(id > 2), arg_max(id, ms), arg_min(message, ms) FROM events GROUP BY host ORDER BY ALL",
    "SELECT arg_max(id, ms), arg_min(host, at_time) FROM events WHERE id < 0",
    "SELECT id, arg_max(id, ms) OVER (ORDER BY id) FROM events ORDER BY id",
    "SELECT mode(host), approx_top_k(host, 1), approx_top_k(host, 5) FROM events",
    *[f"SELECT time_bucket(INTERVAL '{width}', at_time)::text FROM events ORDER BY id" for width in WIDTHS],
    *[
        f"SELECT time_bucket(INTERVAL '{width}', at_time, {third})::text FROM events ORDER BY id"
        for width in ("15 minutes", "2 hours", "1 day", "1 month")
        for third in ("'America/New_York'", "INTERVAL '2 hours'", "TIMESTAMPTZ '2026-02-01 00:00:00Z'")
    ],
    *[
        f"SELECT date_diff('{unit}', at_time::timestamp, TIMESTAMP '2026-03-09 00:00:01') FROM events ORDER BY id"
        for unit in UNITS
    ],
    "SELECT regexp_extract(message, '[0-9]+'), regexp_extract(message, '(.)=([0-9]+)', 2) FROM events ORDER BY id",
    "SELECT if(ms > 5, 'slow', 'fast'), if(ms = 90, NULL, 100 % (ms - 90)) FROM events ORDER BY id",
    "SELECT host, ms FROM events ORDER BY ALL DESC",
    *[
        f"SELECT id, version FROM events e ASOF {kind} JOIN deploys d "
        f"ON e.host = d.host AND e.at_time {sign} d.at_time ORDER BY id"
        for kind in ("", "LEFT")
        for sign in (">=", ">", "<=", "<")
    ],
    "SELECT id, version FROM events ASOF JOIN deploys USING (host, at_time) ORDER BY id",
]
SAMPLE = "(VALUES (1, 'a'), (2, 'b'), (3, 'b')) AS sample (x, t)"
LIST_START = "<!-- The rest of this page is generated from SHOW FUNCTIONS. -->\n"


def test_statements_get_the_answers_of_duckdb(ours: Connection) -> None:
    with duckdb.connect() as reference:
        reference.execute("SET TimeZone = 'UTC'")
        for sql in SETUP:
            ours.execute(sql)
            reference.execute(sql)
        answers = {sql: (rows(ours, sql), reference.execute(sql).fetchall()) for sql in STATEMENTS}
    assert not {sql: both for sql, both in answers.items() if both[0] != both[1]}


def test_approx_top_k_finds_the_frequent_values_among_many(ours: Connection) -> None:
    values = (
        "SELECT CASE WHEN n % 10 < 3 THEN -1 WHEN n % 10 = 3 THEN -2 ELSE n END AS v FROM generate_series(1, 300000) n"
    )
    assert rows(ours, f"SELECT approx_top_k(v, 2) FROM ({values})") == [([-1, -2],)]


def test_a_name_from_another_database_gets_ours(sql_node: Node) -> None:
    lines = (ROOT / "node/query/src/analyzer/registry/counterparts.txt").read_text().splitlines()
    for names, counterpart in (line.split(" :: ") for line in lines):
        for name in set(names.split()) - {"any"}:
            assert counterpart in refusal(lambda name=name: Client(sql_node.url).query(f"SELECT {name}(1)")).message


def example_value(connection: Connection, kind: str, example: str) -> str:
    sql = {"aggregate": f"SELECT ({example})::text FROM {SAMPLE}", "table": f"SELECT * FROM {example}"}
    found = rows(connection, sql.get(kind, f"SELECT ({example})::text"))
    return "" if kind == "table" else f" is `{found[0][0]}`"


def function_list(connection: Connection) -> str:
    """Runs each example, so the values that the page shows are real."""
    functions = sorted(rows(connection, "SHOW FUNCTIONS"), key=lambda it: (it[2] == "Other", it[2], it[0]))
    lines = []
    for topic, group in groupby(functions, lambda it: it[2]):
        entries = list(group)
        lines += ["", f"## {topic}"]
        if described := [entry for entry in entries if entry[4]]:
            lines += ["", "| Function | Gives | Example |", "|---|---|---|"]
        for name, kind, _, _, example, description in described:
            cells = [f"`{name}`", description, f"`{example}`{example_value(connection, kind, example)}"]
            lines.append(f"| {' | '.join(cell.replace('|', chr(92) + '|') for cell in cells)} |")
        if others := ", ".join(f"`{entry[0]}`" for entry in entries if not entry[4]):
            lines += ["", *re.findall(r"(.{1,119})(?: |$)", f"{'Also' if described else 'These are'} {others}.")]
    return "\n".join(lines) + "\n"


def test_the_manual_lists_the_functions_of_the_registry(ours: Connection) -> None:
    page = PAGES["functions.md"]
    written = page.read_text()
    current = written[: written.index(LIST_START)] + LIST_START + function_list(ours)
    if "EDDYLINE_UPDATE_DOCS" in os.environ:
        page.write_text(current)
    elif written != current:
        pytest.fail("docs/functions.md is out of date; run this test with EDDYLINE_UPDATE_DOCS=1")

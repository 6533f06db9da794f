"""Tests SQL that only Eddyline has, so PostgreSQL cannot judge it. The rows are in the log first, then in files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from conformance.embedded import LEAK
from harness.client import Client, refusal
from harness.cluster import STILL, command_line
from harness.node import Node

COLUMNS = {
    "id": "int64",
    "team": "string",
    "at": "timestamp",
    "message": "string",
    "extra": "json",
    "shouted": "json",
}
# Clocks in New York change on 8 March and 1 November 2026.
ROWS = [
    (1, "a", "2026-03-08T06:00:00Z", "conn lost", {"ms": 80, "tags": ["db"], "zone": "eu"}, {"LEVEL": "WARN"}),
    (2, "a", "2026-03-09T03:30:00Z", "connection lost", {"ms": 7, "tags": ["web", "db"]}, None),
    (3, "b", "2026-03-09T04:30:00Z", "disk full", {"ms": 1200, "tags": []}, None),
    (4, "b", "2026-11-02T04:30:00Z", None, {"ms": 12.5}, None),
    (5, "b", "9999-12-31T23:59:59Z", None, {}, None),
]
LOCAL_DAY = "date_bin(interval '1 day', at AT TIME ZONE 'America/New_York')"

ANSWERS: dict[str, list[tuple[Any, ...]]] = {
    # `->>` applies to the result of the call on its left, not to the column inside the call.
    "SELECT lower(shouted) ->> 'level' FROM calls WHERE id = 1": [("warn",)],
    "SELECT max(extra) ->> 'zone' FROM calls WHERE id = 1": [("eu",)],
    # A dotted path without a hint is sent as text, but sorts and aggregates as its JSON value.
    "SELECT extra.ms FROM calls ORDER BY id": [("80",), ("7",), ("1200",), ("12.5",), (None,)],
    "SELECT id FROM calls ORDER BY extra.ms": [(2,), (4,), (1,), (3,), (5,)],
    "SELECT id FROM calls ORDER BY extra.ms DESC LIMIT 2": [(3,), (1,)],
    "SELECT extra.ms = true, NOT extra.zone FROM calls WHERE id = 1": [(None, None)],
    "SELECT min(extra.ms), max(extra.ms) FROM calls": [(7, 1200)],
    "SELECT sum(extra.ms), avg(extra.ms), count(extra.ms) FROM calls": [(1299.5, 324.875, 4)],
    "SELECT team, max(extra.ms) FROM calls GROUP BY team ORDER BY team": [("a", 80), ("b", 1200)],
    "SELECT team, count(*) FROM calls GROUP BY team WITH ROLLUP ORDER BY team": [("a", 2), ("b", 3), (None, 5)],
    "SELECT team, id, count(*) FROM calls WHERE id IN (1, 3) GROUP BY team, id WITH CUBE ORDER BY team, id": [
        ("a", 1, 1),
        ("a", None, 1),
        ("b", 3, 1),
        ("b", None, 1),
        (None, 1, 1),
        (None, 3, 1),
        (None, None, 2),
    ],
    f"SELECT {LOCAL_DAY} FROM calls ORDER BY id": [
        ("2026-03-08T00:00:00Z",),
        ("2026-03-08T00:00:00Z",),
        ("2026-03-09T00:00:00Z",),
        ("2026-11-01T00:00:00Z",),
        ("9999-12-31T00:00:00Z",),
    ],
    "SELECT date_bin(interval '1 hour', at), to_char(at, '%Y/%m/%d %H:%M') FROM calls WHERE id = 5": [
        ("9999-12-31T23:00:00Z", "9999/12/31 23:59")
    ],
    "SELECT chr(0)": [("\0",)],
    "SELECT to_timestamp_millis(id * 1000) FROM calls WHERE id = 2": [("1970-01-01T00:00:02Z",)],
}

# Maps each condition to the ids of the rows that meet it.
CONDITIONS = {
    "lower(shouted) ->> 'level' = 'warn'": [1],
    "extra.ms > 5": [1, 2, 3, 4],
    "extra.ms < 100": [1, 2, 4],
    "extra.ms BETWEEN 10 AND 80": [1, 4],
    "extra.ms IN (7.0, 12.50)": [2, 4],
    "extra.zone = 'eu'": [1],
    "array_has(json_get_array(extra, 'tags'), 'db')": [1, 2],
    f"{LOCAL_DAY} = timestamp '2026-03-08'": [1, 2],
    "has_token(message, 'conn')": [1],
}

REFUSED_QUERIES = (
    "SELECT team, count(*) FROM calls GROUP BY team WITH TOTALS",
    "SELECT sum(1)(id) FROM calls",
    "SELECT count(*) FROM calls ANY LEFT JOIN calls other ON other.id > 1",
    "SELECT one.id FROM calls one ANY LEFT JOIN calls other ON one.team = other.team",
    "SELECT extra ->> '$.zone' FROM calls",
    "SELECT to_timestamp_millis(9223372036854775807)",
    "SELECT to_timestamp_millis(9223372036854775802 + id) FROM calls",
    "SELECT count(*) OVER (ORDER BY at RANGE BETWEEN INTERVAL '-1 day' PRECEDING AND CURRENT ROW) FROM calls",
)
REFUSED_CONDITIONS = (
    "extra ->> '$.zone' IS NULL",
    "has_token(message, 'conn*')",
    "to_timestamp_millis(9223372036854775802 + id) > at",
)


@pytest.fixture(scope="module")
def node(binary: Path, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Node]:
    with Node(binary, tmp_path_factory.mktemp("answers"), *command_line(STILL)) as started:
        yield started
        assert "panicked" not in started.log()


@pytest.fixture(params=["log", "files"])
def api(node: Node, request: pytest.FixtureRequest) -> Iterator[Client]:
    client = Client(node.url)
    client.put_table("calls", {"columns": [{"name": name, "type": type_name} for name, type_name in COLUMNS.items()]})
    client.append("calls", None, [dict(zip(COLUMNS, row, strict=True)) for row in ROWS])
    if request.param == "files":
        client.optimize("calls")
    yield client
    client.drop_table("calls")


def assert_refused(api: Client, sql: str) -> None:
    error = refusal(lambda: api.query(sql))
    assert (error.status, error.code) == (400, "invalid_query")
    assert not LEAK.search(error.message)


@pytest.mark.parametrize("sql", ANSWERS)
def test_query_has_its_answer(api: Client, sql: str) -> None:
    assert api.query(sql) == ANSWERS[sql]


@pytest.mark.parametrize("condition", CONDITIONS)
def test_select_and_delete_find_the_rows_of_a_condition(api: Client, condition: str) -> None:
    ids = CONDITIONS[condition]
    assert api.column(f"SELECT id FROM calls WHERE {condition} ORDER BY id") == ids
    assert api.change(f"DELETE FROM calls WHERE {condition}") == len(ids)
    assert api.column("SELECT id FROM calls ORDER BY id") == [row[0] for row in ROWS if row[0] not in ids]


@pytest.mark.parametrize("condition", CONDITIONS)
def test_update_finds_the_rows_of_a_condition(api: Client, condition: str) -> None:
    ids = CONDITIONS[condition]
    assert api.change(f"UPDATE calls SET team = 'changed' WHERE {condition}") == len(ids)
    assert api.column("SELECT id FROM calls WHERE team = 'changed' ORDER BY id") == ids


@pytest.mark.parametrize("sql", REFUSED_QUERIES)
def test_query_is_refused(api: Client, sql: str) -> None:
    assert_refused(api, sql)


@pytest.mark.parametrize("start", ["SELECT id FROM calls", "DELETE FROM calls", "UPDATE calls SET team = 'changed'"])
@pytest.mark.parametrize("condition", REFUSED_CONDITIONS)
def test_condition_is_refused_and_changes_nothing(api: Client, start: str, condition: str) -> None:
    assert_refused(api, f"{start} WHERE {condition}")
    assert api.query("SELECT id, team FROM calls ORDER BY id") == [row[:2] for row in ROWS]

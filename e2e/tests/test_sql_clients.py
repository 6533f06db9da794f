"""Real clients see through Eddyline's port what they see through PostgreSQL's."""

import os
import shutil
import subprocess
from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from uuid import UUID

import pandas
import psycopg
import pytest
import sqlalchemy
from psycopg.types.json import Jsonb

from harness.client import Client
from harness.environment import child_environment
from harness.node import Node
from harness.postgres import Postgres
from harness.sql_clients import Connection, connect, failure, psql, rows, url_of

SETUP = r"""
CREATE TABLE every_type (
    id bigint PRIMARY KEY, flag boolean, small smallint, whole integer, single real, twice double precision,
    exact numeric(12,3), words text, data bytea, day date, at timestamptz, extra jsonb, tags text[], numbers bigint[]
);
INSERT INTO every_type VALUES
    (1, true, -32768, 2147483647, 1.5, 1e300, -123456789.125, E'tab\t"é" \\ 🌊', '\x00ff', '0001-01-01',
     '2026-03-01 12:00:00.000001+02', '[["é"]]', '{"a b",NULL,"","NULL"}', '{-9223372036854775808}'),
    (2, false, 0, 0, '-Infinity', 0.1, 0, '', '', '9999-12-31', '1969-12-31 23:59:59.5Z', '"text"', '{}', '{}');
INSERT INTO every_type (id) VALUES (3);
CREATE VIEW flagged AS SELECT id, words FROM every_type WHERE flag;
"""
ROW = (
    4, True, 7, -8, 0.25, -1e-300, Decimal("0.001"), "it's; --", b"\0\\", date(2026, 2, 28),
    datetime(2026, 3, 1, 12, 0, 0, 5, UTC), Jsonb({"k": ["é"]}), ["x,y", None, '"'], [1, 2**62],
)  # fmt: skip


@pytest.fixture
def urls(sql_node: Node, postgres: Postgres) -> list[str]:
    """Eddyline's and PostgreSQL's, which have the same table and view."""
    both = [url_of(sql_node), postgres.create_database().url.replace("postgres:", "postgresql:")]
    for url in both:
        with connect(url) as connection:
            connection.execute(SETUP)
    return both


def assert_same(urls: list[str], look: Callable[[str], Any]) -> Any:
    found, expected = map(look, urls)
    assert found == expected
    return found


@pytest.mark.parametrize(
    "script",
    [
        r"\dt",
        r"\dv",
        r"\d",
        r"\d every_type",
        r"\d flagged",
        r"\dt every*",
        "SELECT * FROM every_type ORDER BY id",
        "SET TimeZone = 'Asia/Kolkata'; SELECT at, at::date, date_trunc('day', at) FROM every_type ORDER BY id",
        r"INSERT INTO every_type (id, words) VALUES ($1, $2) \bind 9 'a b' \g"
        "\nSELECT words FROM every_type WHERE id = 9",
        "UPDATE every_type SET small = 1 WHERE id > 1; DELETE FROM every_type WHERE id = 3; TRUNCATE every_type",
        "SELECT count(*), max(id) + 1, 'a', now() IS NULL, sum(small)::int FROM every_type",
        r"\copy (SELECT * FROM every_type ORDER BY id) TO STDOUT CSV HEADER",
    ],
)
def test_psql_prints_the_same(urls: list[str], script: str) -> None:
    outcome = assert_same(urls, lambda url: psql(url, script))
    assert outcome.status == 0 and outcome.stdout


@pytest.mark.parametrize("script", [r"\dt+", r"\d+ every_type", r"\d+ flagged", r"\dn", r"\l", r"\di", r"\conninfo"])
def test_the_other_listings_of_psql_run(urls: list[str], script: str) -> None:
    outcome = psql(urls[0], script)
    assert outcome.status == 0 and outcome.stdout and not outcome.stderr, outcome.text


@pytest.mark.parametrize("placeholder", ["%t", "%b"])
def test_psycopg_writes_and_reads_every_type(urls: list[str], placeholder: str) -> None:
    def look(url: str) -> Any:
        with connect(url, autocommit=False) as connection:
            cursor = connection.cursor(binary=placeholder == "%b")
            insert = f"INSERT INTO every_type VALUES ({', '.join([placeholder] * len(ROW))})"
            cursor.executemany(insert, [(key, *ROW[1:]) for key in range(4, 12)])
            inserted = cursor.rowcount
            cursor.execute(f"SELECT * FROM every_type WHERE id > {placeholder} ORDER BY id", [0])
            return inserted, [tuple(column) for column in cursor.description], cursor.fetchall()

    assert len(assert_same(urls, look)[2]) == 11


@pytest.mark.parametrize("placeholder", ["%t", "%b"])
def test_a_parameter_of_each_type_comes_back_and_finds_its_row(urls: list[str], placeholder: str) -> None:
    others = [time(1, 2, 3, 4), timedelta(days=-1, microseconds=7), datetime(2026, 1, 2, 3), Decimal("1e-20"), 2**70]

    def look(url: str) -> Any:
        with connect(url) as connection:
            connection.execute(f"INSERT INTO every_type VALUES ({', '.join(['%s'] * len(ROW))})", ROW)
            names = [column.name for column in connection.execute("SELECT * FROM every_type").description]
            found = [
                rows(connection, f"SELECT id FROM every_type WHERE id = 4 AND {name} = {placeholder}", value)
                for name, value in zip(names[:-2], ROW, strict=False)
            ]
            cursor = connection.cursor(binary=placeholder == "%b")
            echoed = [cursor.execute(f"SELECT {placeholder}", [value]).fetchall() for value in [*ROW[:-2], *others]]
            return found, echoed, rows(connection, f"SELECT {placeholder}::text", UUID(int=5))

    assert assert_same(urls, look)[0] == [[(4,)]] * (len(ROW) - 2)


def test_the_types_that_postgresql_lacks_arrive_in_wider_ones(sql_node: Node, ours: Connection) -> None:
    types = ["int8", "uint8", "uint16", "uint32", "uint64", "struct<a int64, b string>", "list<list<int64>>"]
    values = [-128, 255, 65_535, 2**32 - 1, 2**64 - 1, {"a": 1, "b": None}, [[1], [], [2, 3]]]
    api = Client(sql_node.url)
    api.put_table("t", {"columns": [{"name": f"c{at}", "type": name} for at, name in enumerate(types)]})
    api.append("t", None, [{f"c{at}": value for at, value in enumerate(values)}])
    ours.execute("INSERT INTO t VALUES (%s, %s, %s, %s, %s, %s, %s)", [*values[:5], *map(Jsonb, values[5:])])
    for is_binary in (False, True):
        assert ours.execute("SELECT * FROM t", binary=is_binary).fetchall() == [tuple(values)] * 2


def test_copy_touches_no_file_of_the_server(ours: Connection, tmp_path: Path) -> None:
    ours.execute("CREATE TABLE t AS SELECT 1 AS n")
    for direction in ("TO", "FROM", "TO PROGRAM"):
        assert "FROM STDIN or TO STDOUT" in str(failure(ours, f"COPY t {direction} '{tmp_path / 'rows'}'"))
    assert not (tmp_path / "rows").exists()


def engine_of(url: str) -> sqlalchemy.Engine:
    return sqlalchemy.create_engine(url.replace("postgresql:", "postgresql+psycopg:"), poolclass=sqlalchemy.NullPool)


def test_sqlalchemy_reflects_inserts_and_reads(urls: list[str]) -> None:
    def look(url: str) -> Any:
        engine, metadata = engine_of(url), sqlalchemy.MetaData()
        metadata.reflect(engine, views=True)
        table, inspector = metadata.tables["every_type"], sqlalchemy.inspect(engine)
        with engine.begin() as connection:
            connection.execute(table.insert().values((*ROW[:11], {"k": 1}, *ROW[12:])))
            found = connection.execute(table.select().where(table.c.id > 0).order_by(table.c.id).limit(10)).all()
        columns = {
            name: [(column.name, repr(column.type), column.nullable, column.primary_key) for column in each.columns]
            for name, each in metadata.tables.items()
        }
        names = inspector.get_table_names(), inspector.get_view_names(), inspector.has_table("missing")
        return found, columns, names, inspector.get_pk_constraint("every_type")

    assert len(assert_same(urls, look)[0]) == 4


def test_pandas_creates_replaces_and_reads_tables(urls: list[str]) -> None:
    frame = pandas.DataFrame({"n": [1, 2], "x": [0.5, None], "Text": ["a", None], "ok": [True, False]})
    frame["at"] = pandas.to_datetime(["2026-03-01T12:00:00Z", None])

    def look(url: str) -> Any:
        engine = engine_of(url)
        for mode in ("fail", "replace", "append"):
            frame.to_sql("frame", engine, if_exists=mode)
        query = sqlalchemy.text("SELECT * FROM every_type WHERE id < :most ORDER BY id")
        written = pandas.read_sql_table("frame", engine).sort_values("n", ignore_index=True)
        return written, pandas.read_sql(query, engine, params={"most": 9}).drop(columns="day")

    for found, expected in zip(*map(look, urls), strict=True):
        pandas.testing.assert_frame_equal(found, expected)
        assert len(found) >= 3


def test_the_jdbc_driver_inserts_reads_and_lists(urls: list[str]) -> None:
    home = Path(os.environ["EDDYLINE_E2E_JDBC"])
    java = shutil.which("java") or home / "java/bin/java"
    command = [java, "-Duser.timezone=America/New_York", "-cp", home / "usr/share/java/postgresql.jar"]

    def look(url: str) -> Any:
        parts = urlsplit(url)
        jdbc_url = f"jdbc:postgresql://{parts.hostname}:{parts.port}{parts.path}?user={parts.username}"
        arguments = [Path(__file__).parents[1] / "fixtures/Jdbc.java", jdbc_url]
        done = subprocess.run([*command, *arguments], capture_output=True, env=child_environment(), timeout=300)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.splitlines()

    assert len(assert_same(urls, look)) > 8 * 13


@pytest.mark.parametrize("options", ["", "(FORMAT csv, HEADER)", "(FORMAT binary)", "(DELIMITER '|', NULL 'nil')"])
def test_copy_gives_and_takes_the_bytes_of_postgresql(urls: list[str], options: str) -> None:
    def copied(url: str) -> bytes:
        statement = f"COPY (SELECT * FROM every_type ORDER BY id) TO STDOUT {options}"
        with connect(url) as connection, connection.cursor().copy(statement) as copy:
            return b"".join(copy)

    data = assert_same(urls, copied)
    with connect(urls[0]) as connection:
        connection.execute("TRUNCATE every_type")
        with connection.cursor().copy(f"COPY every_type FROM STDIN {options}") as copy:
            for start in range(0, len(data), 7):
                copy.write(data[start : start + 7])
    assert copied(urls[0]) == data


@pytest.mark.parametrize(
    "sql",
    [
        "SELEC 1",
        "SELECT * FROM missing",
        "SELECT missing FROM every_type",
        "SELECT missing(1)",
        "SELECT 1 / (id - 1) FROM every_type",
        "SELECT 'x'::int",
        "SELECT whole::smallint FROM every_type",
        "SELECT at + interval '1000000 years' FROM every_type",
        "SELECT id + 9223372036854775807 FROM every_type",
        "INSERT INTO every_type (id) VALUES (NULL)",
        "INSERT INTO every_type (flag) VALUES (true)",
        "INSERT INTO every_type (id, missing) VALUES (1, 1)",
        "CREATE TABLE every_type (n int)",
        "CREATE TABLE t (n int, n int)",
        "DROP TABLE every_type",
        "DROP TABLE flagged",
        "SET missing = 1",
        "SET TimeZone = 'Mars/Olympus'",
        "BEGIN READ ONLY; DELETE FROM every_type",
        "SET statement_timeout = 50; SELECT sum(n) FROM generate_series(1, 100000000000) n",
    ],
)
def test_an_error_has_the_same_sqlstate(urls: list[str], sql: str) -> None:
    def look(url: str) -> Any:
        with connect(url) as connection, pytest.raises(psycopg.Error) as caught:
            connection.execute(sql)
        return caught.value.sqlstate

    assert_same(urls, look)

"""Real Debezium mirrors tables of a real PostgreSQL, and the copies must equal them value for value."""

import itertools
import math
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from harness.client import Client
from harness.debezium import Debezium
from harness.node import Node
from harness.postgres import Database, Postgres
from harness.services import free_port
from harness.sql_clients import PG_LISTEN, connect, rows, url_of


class Column(NamedTuple):
    name: str
    theirs: str
    ours: str
    # An expression of `n`, which differs by row and by round, and of `size`.
    value: str


SMALL = [
    Column("flag", "boolean", "bool", "n % 2 = 0"),
    Column("small", "smallint", "int16", "-n"),
    Column("medium", "integer DEFAULT 7", "int32", "hashint4(n)"),
    Column("big", "bigint", "int64", "hashint8extended(n, 0)"),
    Column("ratio", "float8", "float64", "n / 7::float8"),
    Column("price", "numeric(12,2)", "decimal(12,2)", "hashint4(n) / 100.0"),
    Column("wide", "numeric(38,10)", "decimal(38,10)", "hashint8extended(n, 1) * 1000.0000000001"),
    Column("unscaled", "numeric", "decimal(30,6)", "round(hashint4(n) / 7.0, n % 7)"),
    Column("label", "text", "string", r"""E'é "🌊" \\ \n' || n"""),
    Column("born", "date", "date", "date '1970-01-01' + hashint4(n) % 50000"),
    Column("alarm", "time", "time", "time '00:00' + n * interval '61.000001 s'"),
    Column("naive", "timestamp", "timestamp", "timestamp 'epoch' + hashint4(n) * interval '1.000001 s'"),
    Column("coarse_alarm", "time(3)", "time", "time '00:00' + n * interval '61.001 s'"),
    Column("coarse_naive", "timestamp(0)", "timestamp", "timestamp 'epoch' + hashint4(n) * interval '1 s'"),
    Column("zoned", "timestamptz", "timestamp", "timestamptz 'epoch' + hashint4(n) * interval '1.000001 s'"),
    Column("token", "uuid", "uuid", "md5(n::text)::uuid"),
    Column("note", "json", "json", "json_build_object('n', n, 'list', json_build_array('é', NULL, 1.5))"),
    Column("prices", "numeric(12,2)[]", "list<decimal(12,2)>", "ARRAY[n / 100.0, NULL, -1]"),
    Column("dates", "date[]", "list<date>", "ARRAY[date '2026-03-01' + n]"),
]
# PostgreSQL stores large values of these out of line, and does not log them for an update that leaves them alone.
LARGE = [
    Column("body", "text", "string", "repeat(md5(n::text), size)"),
    Column("blob", "bytea", "bytes", "decode(repeat(md5(n::text), size), 'hex')"),
    Column("document", "jsonb", "json", "jsonb_build_object('text', repeat(md5(n::text), size))"),
    Column("words", "text[]", "list<string>", "array_fill('a,' || n, ARRAY[size]) || NULL::text"),
    Column("numbers", "integer[]", "list<int32>", "array_fill(n, ARRAY[size])"),
    Column("totals", "bigint[]", "list<int64>", "array_fill(-n, ARRAY[size])"),
    Column("tokens", "uuid[]", "list<uuid>", "array_fill(md5(n::text)::uuid, ARRAY[size])"),
]
COLUMNS = SMALL + LARGE
# The units in which Debezium counts. Only an event's schema tells them.
UNITS = {"alarm": "us", "naive": "us", "coarse_alarm": "ms", "coarse_naive": "ms"}
EXTREMES = """
    INSERT INTO {table}
        (id, small, big, ratio, price, unscaled, label, born, alarm, naive, zoned, blob, document, words)
    VALUES
        ({first} + 91, -32768, -9223372036854775808, '-Infinity', -9999999999.99, 1000, '', '0001-01-01', '00:00',
            '0001-01-01', '0001-01-01 00:00Z', '', '"text"', '{{}}'),
        ({first} + 92, 32767, 9223372036854775807, 'NaN', 9999999999.99, 1e20, 'NULL', '9999-12-31', '23:59:59.999999',
            '9999-12-31 23:59:59.999999', '9999-12-31 23:59:59.999999Z', '\\x00', 'null', '{{"", "NULL"}}');
"""
TABLES = {"versioned": {"versionColumn": "lsn"}, "unversioned": {}}
CHATTER = {"heartbeat.interval.ms": "500", "provide.transaction.metadata": "true"}


class Mirror:
    """The tables on both sides. The same statements change each source table."""

    def __init__(self, source: Database, node: Node, units: Mapping[str, str]) -> None:
        self._source = source
        self._node = node
        self._rounds = itertools.count(1)
        self._markers = itertools.count(-1, -1)
        definitions = ", ".join(f"{column.name} {column.theirs}" for column in COLUMNS)
        uncompressed = ", ".join(f"ALTER {column.name} SET STORAGE EXTERNAL" for column in LARGE)
        for table, versioning in TABLES.items():
            source.sql(
                f"CREATE TABLE {table} (id bigint PRIMARY KEY, {definitions}); ALTER TABLE {table} {uncompressed}"
            )
            types = {"id": "int64"} | {column.name: column.ours for column in COLUMNS}
            types |= dict.fromkeys(versioning.values(), "int64")
            columns = [{"name": name, "type": kind, "epochUnit": units.get(name)} for name, kind in types.items()]
            spec = {"columns": columns, "primaryKey": ["id"], "input": {"envelope": "debezium"}, **versioning}
            Client(node.url).put_table(table, spec)

    def change(self) -> None:
        """Inserts rows, and then updates and deletes some of them and some of earlier rounds."""
        number = next(self._rounds)
        first = 100 * number

        def insert(table: str, low: int, high: int) -> str:
            return f"""
                INSERT INTO {table} SELECT id, {", ".join(column.value for column in COLUMNS)}
                FROM generate_series({first + low}, {first + high}) id,
                    LATERAL (SELECT id + {high} AS n, CASE id % 4 WHEN 0 THEN 600 ELSE 1 END AS size) inputs;
            """

        def assign(columns: list[Column], size: int) -> str:
            names, values = ", ".join(column.name for column in columns), ", ".join(column.value for column in columns)
            return f"({names}) = (SELECT {values} FROM (SELECT id::int + {number} AS n, {size} AS size) inputs)"

        nulls = ", ".join(f"{column.name} = NULL" for column in COLUMNS)
        for table in TABLES:
            self._source.sql(f"""
                {insert(table, 0, 39)}
                {EXTREMES.format(table=table, first=first)}
                UPDATE {table} SET {assign(SMALL, 1)} WHERE id % 100 BETWEEN 0 AND 19;
                UPDATE {table} SET {assign([LARGE[number % len(LARGE)]], 700)} WHERE id % 100 BETWEEN 16 AND 23;
                UPDATE {table} SET {nulls} WHERE id IN ({first + 24}, {first + 25});
                DELETE FROM {table} WHERE id IN ({first + 28}, {first + 29}, {first - 100}, {first - 99});
                UPDATE {table} SET id = id + 50 WHERE id = {first + 31};

                BEGIN;
                {insert(table, 40, 48)}
                UPDATE {table} SET medium = 1 WHERE id BETWEEN {first + 32} AND {first + 48};
                UPDATE {table} SET medium = 2 WHERE id BETWEEN {first + 32} AND {first + 48};
                DELETE FROM {table} WHERE id BETWEEN {first + 44} AND {first + 48};
                {insert(table, 44, 45)}
                COMMIT;

                BEGIN;
                DELETE FROM {table};
                ROLLBACK;
            """)
            out_of_line = " AND ".join(f"pg_column_toast_chunk_id({column.name}) IS NOT NULL" for column in LARGE)
            assert self._source.number(f"SELECT count(*) FROM {table} WHERE id = {first + 4} AND {out_of_line}") == 1

    def truncate(self) -> None:
        """Empties the tables. In the same transaction, one key comes back."""
        returns = "".join(f"INSERT INTO {table} (id, label) VALUES (104, 'back');" for table in TABLES)
        self._source.sql(f"BEGIN; TRUNCATE {', '.join(TABLES)}; {returns} COMMIT")

    def check_snapshot(self, debezium: Debezium) -> None:
        client = Client(self._node.url)
        for table in TABLES:
            count = self._source.number(f"SELECT count(*) FROM {table}")
            debezium.wait_until(lambda table=table, count=count: client.count(table) >= count, f"the rows of {table}")
            self._assert_equal(table)

    def check(self, debezium: Debezium) -> None:
        """Events arrive in order, so the tables must be equal as soon as a last row has arrived."""
        client, marker = Client(self._node.url), next(self._markers)
        for table in TABLES:
            self._source.sql(f"INSERT INTO {table} (id) VALUES ({marker})")
            query = f"SELECT id FROM {table} WHERE id = {marker}"
            debezium.wait_until(lambda query=query: client.query(query), f"row {marker} of {table}")
            self._assert_equal(table)

    def _assert_equal(self, table: str) -> None:
        theirs, ours = self._read(self._source.url, table), self._read(url_of(self._node), table)
        assert [row[0] for row in ours] == [row[0] for row in theirs], f"the keys of {table} differ"
        differences = [
            f"{table}.{column.name} of row {their_row[0]} is {reprlib.repr(got)}, not {reprlib.repr(expected)}"
            for our_row, their_row in zip(ours, theirs, strict=True)
            for column, got, expected in zip(COLUMNS, our_row[1:], their_row[1:], strict=True)
            if got != expected and not (is_nan(got) and is_nan(expected))
        ]
        assert not differences, "\n".join(differences[:20])

    def _read(self, url: str, table: str) -> list[tuple[Any, ...]]:
        values = [f"{column.name}::timestamptz" if column.ours == "timestamp" else column.name for column in COLUMNS]
        with connect(url, options="-c TimeZone=UTC") as connection:
            return rows(connection, f"SELECT id, {', '.join(values)} FROM {table} ORDER BY id")


def is_nan(value: object) -> bool:
    return isinstance(value, float) and math.isnan(value)


@contextmanager
def replaying(debezium: Debezium) -> Iterator[None]:
    """Afterwards kills Debezium and starts it again. It then sends the changes of the block a second time."""
    debezium.hold_offsets()
    yield
    debezium.kill()
    debezium.start()


@pytest.fixture
def server() -> Iterator[Postgres]:
    """A PostgreSQL server of the test's own, with logical decoding."""
    with Postgres() as service:
        service.restart_with({"postgresql.auto.conf": b"wal_level = logical\n"})
        yield service


@pytest.fixture
def node(binary: Path, tmp_path: Path) -> Iterator[Node]:
    """An embedded node that keeps its URL across restarts."""
    with Node(binary, tmp_path / "node", "--listen", f"127.0.0.1:{free_port()}", *PG_LISTEN) as started:
        yield started


def test_tables_stay_equal_through_changes_and_crashes(server: Postgres, node: Node, tmp_path: Path) -> None:
    source = server.create_database()
    mirror = Mirror(source, node, units={})
    mirror.change()
    with Debezium(tmp_path / "debezium", source, node.url, list(TABLES), CHATTER) as debezium:
        mirror.check_snapshot(debezium)
        mirror.change()
        mirror.check(debezium)

        with replaying(debezium):
            mirror.change()
            mirror.truncate()
            mirror.check(debezium)
            mirror.change()
            mirror.check(debezium)
        mirror.check(debezium)

        # The large values that the next updates leave alone are now in files.
        for table in TABLES:
            Client(node.url).optimize(table)
        with replaying(debezium):
            mirror.change()
            mirror.change()
            mirror.check(debezium)
        mirror.check(debezium)

        mirror.change()
        with server.down():
            pass
        mirror.change()
        mirror.check(debezium)

        retries = debezium.retries()
        mirror.change()
        node.kill()
        mirror.change()
        debezium.wait_until(lambda: debezium.retries() > retries, "a request to fail")
        node.start()
        mirror.check(debezium)


def test_events_need_no_schemas(server: Postgres, node: Node, tmp_path: Path) -> None:
    source = server.create_database()
    mirror = Mirror(source, node, UNITS)
    mirror.change()
    properties = {**CHATTER, "converter.schemas.enable": "false", "decimal.handling.mode": "string"}
    with Debezium(tmp_path / "debezium", source, node.url, list(TABLES), properties) as debezium:
        mirror.check_snapshot(debezium)
        mirror.change()
        mirror.check(debezium)
        mirror.truncate()
        mirror.change()
        mirror.check(debezium)

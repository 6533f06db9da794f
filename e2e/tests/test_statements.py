"""DDL, INSERT and views, by both protocols."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pytest

from harness.client import Client, refusal
from harness.cluster import STILL, Cluster
from harness.credentials import write_key
from harness.node import Node
from harness.sql_clients import PG_LISTEN, Connection, connect, failure, rows, url_of
from harness.waiting import wait_until

WIDE_ROWS = "SELECT n, repeat(md5(n::text), 8) AS words FROM generate_series(1, {}) n"


@pytest.fixture
def api(sql_node: Node) -> Client:
    return Client(sql_node.url)


def run(api: Client, *statements: str) -> None:
    for sql in statements:
        api.call("POST", "/v1/query", {"sql": sql})


def test_create_table_gives_the_spec_of_a_put_and_show_create_gives_it_back(api: Client) -> None:
    spec = {
        "columns": [
            {"name": "id", "type": "int64", "nullable": False},
            {"name": "At", "type": "timestamp", "epochUnit": "ms", "default": "2026-03-01T12:00:00Z"},
            {"name": "total", "type": "decimal(12,2)", "default": "1.50"},
            {"name": "order", "type": "list<struct<a int8, b string>>"},
            {"name": "extra", "type": "json", "hints": {"user.id": "int64"}},
            {"name": "words", "type": "string", "default": "it's"},
        ],
        "clusterBy": ["At", "id"],
        "indexes": [{"column": "words", "type": "text"}],
        "retention": {"column": "At", "period": "30d"},
        "input": {"unknownFields": "keep", "keepIn": "extra"},
    }
    expected = api.put_table("put", spec)["spec"]
    run(
        api,
        """CREATE TABLE made (
            id bigint NOT NULL, "At" timestamptz DEFAULT '2026-03-01 12:00' WITH (epoch_unit = 'ms'),
            total numeric(12,2) DEFAULT 1.50, "order" struct<a tinyint, b text>[],
            extra jsonb WITH (hints = '{"user.id": "int64"}'), words text DEFAULT 'it''s'
        ) WITH (cluster_by = 'At, id', retention.column = 'At', retention.period = '30d',
                input = '{"unknownFields": "keep", "keepIn": "extra"}')""",
        "CREATE INDEX ON made USING text (words)",
    )
    assert api.table("made")["spec"] == expected
    (statement,) = api.column("SHOW CREATE TABLE put")
    run(api, "DROP TABLE put", statement)
    assert api.table("put")["spec"] == expected


def test_a_script_leaves_what_it_leaves_in_postgresql(ours: Connection, theirs: Connection) -> None:
    script = [
        "CREATE TABLE t (id int NOT NULL, words text DEFAULT 'none', exact numeric(5,1))",
        "CREATE TABLE IF NOT EXISTS t (other int)",
        "INSERT INTO t VALUES (1, DEFAULT, 1.25), (2.5, 7, '3'), ('4', NULL, NULL)",
        "INSERT INTO t (exact, id) SELECT id * 1.5, id + 10 FROM t WHERE id > 1",
        "ALTER TABLE t ADD COLUMN day date DEFAULT '2026-03-01', ALTER COLUMN id TYPE bigint",
        "ALTER TABLE t ALTER COLUMN words SET DEFAULT 'new', ALTER COLUMN id DROP NOT NULL",
        "INSERT INTO t (id) VALUES (NULL), (9000000000)",
        "CREATE TABLE copied (a, b) AS SELECT id, upper(words), day FROM t WHERE id < 100",
        "CREATE VIEW v (key) AS SELECT * FROM t WHERE id > 1",
        "CREATE VIEW w AS SELECT key, count(*) FROM v GROUP BY key",
        "ALTER TABLE t ADD later int",
        "INSERT INTO t WITH more AS (SELECT key FROM w) SELECT key + 1 FROM more",
        "CREATE TABLE exact AS SELECT id * 0.1 AS tenth FROM t",
        "TRUNCATE copied",
        "INSERT INTO copied SELECT key FROM v",
        "DROP VIEW v CASCADE",
        "DROP TABLE IF EXISTS missing, copied",
    ]
    names = "SELECT table_name FROM information_schema.tables WHERE table_schema = 'public' ORDER BY 1"
    columns = (
        "SELECT table_name, column_name, data_type, is_nullable FROM information_schema.columns "
        "WHERE table_schema = 'public' ORDER BY table_name, ordinal_position"
    )
    for sql in script:
        assert ours.execute(sql).statusmessage == theirs.execute(sql).statusmessage, sql
        assert rows(ours, columns) == rows(theirs, columns), sql
        for (name,) in rows(theirs, names):
            found, expected = (sorted(rows(it, f"SELECT * FROM {name}"), key=repr) for it in (ours, theirs))
            assert found == expected, sql


@pytest.mark.parametrize(
    ("sql", "complaint"),
    [
        ("CREATE TABLE u (n int UNIQUE)", "UNIQUE"),
        ("CREATE TABLE u (n int DEFAULT random())", "constant"),
        ("CREATE TABLE u (n int) WITH (clusterby_typo = 'n')", "clusterbyTypo"),
        ("CREATE TABLE u (n numeric)", "numeric("),
        ("CREATE TEMPORARY TABLE u (n int)", "temporary"),
        ("CREATE TABLE u AS SELECT 1 / (n - 1) AS n FROM t", "zero"),
        ("ALTER TABLE t DROP COLUMN n", "1 to 2000 columns"),
        ("ALTER TABLE t ALTER COLUMN n TYPE smallint", "int16"),
        ("INSERT INTO t VALUES (1) ON CONFLICT DO NOTHING", "ON CONFLICT"),
        ("INSERT INTO t VALUES (1), (3000000000)", "range"),
        ("INSERT INTO t VALUES (1, 2)", "more"),
        ("INSERT INTO t DEFAULT VALUES", "DEFAULT VALUES"),
        ("UPDATE t SET n = DEFAULT", "DEFAULT"),
        ("CREATE TABLE u AS SELECT * FROM t WITH NO DATA", "LIMIT 0"),
        ("INSERT INTO v VALUES (1)", "view"),
        ("DELETE FROM v", "view"),
        ("CREATE OR REPLACE VIEW v AS SELECT * FROM v", "itself"),
        ("CREATE TABLE v (n int)", "already"),
        ("DROP TABLE t", "CASCADE"),
    ],
)
def test_a_refused_statement_names_the_cause_and_changes_nothing(api: Client, sql: str, complaint: str) -> None:
    run(api, "CREATE TABLE t (n int)", "INSERT INTO t VALUES (1)", "CREATE VIEW v AS SELECT * FROM t")
    error = refusal(lambda: run(api, sql))
    assert error.status < 500 and complaint in error.message
    assert (api.query("SELECT * FROM v"), api.column("SELECT name FROM system.tables")) == ([(1,)], ["t"])


def test_a_table_that_diverts_bad_rows_refuses_those_of_an_insert(api: Client) -> None:
    run(api, "CREATE TABLE t (key int, n int NOT NULL) WITH (primary_key = 'key', input.bad_rows = 'divert')")
    for sql in ("INSERT INTO t VALUES (1)", "INSERT INTO t VALUES (1, 1), (NULL, 2)", "INSERT INTO t (n) VALUES (1)"):
        assert refusal(lambda sql=sql: run(api, sql)).status == 400
    assert (api.count("t"), api.count("t_rejected")) == (0, 0)


def test_a_managed_table_refuses_ddl_and_takes_rows(api: Client) -> None:
    run(api, "CREATE TABLE t (n int)")
    api.call("PUT", "/v1/managers", {"tables": {"T": "the Table resource prod/t"}})
    for sql in ("DROP TABLE t", "ALTER TABLE t ADD m int", "CREATE INDEX ON t (n)"):
        assert "the Table resource prod/t" in refusal(lambda sql=sql: run(api, sql)).message
    assert api.change("INSERT INTO t VALUES (1)") == 1
    api.call("PUT", "/v1/managers", {"tables": {}})
    run(api, "DROP TABLE t")


def test_an_insert_larger_than_memory_is_all_or_nothing(
    binary: Path, tmp_path: Path, background: ThreadPoolExecutor
) -> None:
    with Node(binary, tmp_path, "--memory", "256Mi", *PG_LISTEN) as node, connect(url_of(node)) as connection:
        api, total = Client(node.url), 1_200_000
        connection.execute("CREATE TABLE t (n bigint, words text)")
        failing = f"INSERT INTO t SELECT n / (100000 - n), words FROM ({WIDE_ROWS.format(100_000)})"
        assert failure(connection, failing).sqlstate == "22012"
        inserting, seen = background.submit(connection.execute, f"INSERT INTO t {WIDE_ROWS.format(total)}"), set()
        wait_until(lambda: seen.add(api.count("t")) or inserting.done(), "the INSERT to end", 600)
        assert inserting.result().rowcount == total and seen <= {0, total}
        assert api.query("SELECT count(*), sum(n) FROM t") == [(total, total * (total + 1) // 2)]


def test_a_crash_during_an_insert_leaves_none_of_its_rows(
    sql_node: Node, api: Client, ours: Connection, background: ThreadPoolExecutor
) -> None:
    ours.execute("CREATE TABLE t (n bigint, words text)")
    error = background.submit(failure, ours, f"INSERT INTO t {WIDE_ROWS.format(10**10)}")
    wait_until(lambda: any(stream["nextOffset"] for stream in api.streams("t")), "some rows to be stored")
    sql_node.kill()
    assert isinstance(error.result(60), psycopg.OperationalError)
    sql_node.start()
    assert Client(sql_node.url).count("t") == 0


def test_every_server_of_a_cluster_sees_a_statement_at_once(cluster: Cluster) -> None:
    cluster.flags |= STILL
    cluster.start(servers=2, workers=0)
    one, other = map(Client, cluster.urls())
    run(one, f"CREATE TABLE t AS {WIDE_ROWS.format(20_000)}")
    run(other, "CREATE VIEW v AS SELECT n FROM t", "INSERT INTO t SELECT * FROM t")
    assert one.count("v") == 40_000
    run(other, "CREATE OR REPLACE VIEW v AS SELECT n FROM t WHERE n = 1")
    assert one.count("v") == 2
    run(one, "TRUNCATE t")
    assert other.count("v") == 0


def test_a_view_keeps_the_zone_of_its_constants(ours: Connection, theirs: Connection) -> None:
    for connection in (ours, theirs):
        connection.execute(
            """SET TimeZone = 'America/New_York'; CREATE TABLE t AS SELECT timestamptz '2026-07-01 15:30Z' AS at;
            CREATE VIEW v AS SELECT at >= '2026-07-01 12:00' AS late, at::date AS day,
                timestamptz '2026-07-01' AS first, at > date '2026-07-02' AS next FROM t"""
        )
    for zone in ("America/New_York", "Asia/Tokyo", "UTC"):
        for connection in (ours, theirs):
            connection.execute(f"SET TimeZone = '{zone}'")
        sql = "SELECT *, first > '2026-07-01 02:00' FROM v"
        assert rows(ours, sql) == rows(theirs, sql), zone


def test_a_top_n_stays_lazy_through_a_view(api: Client) -> None:
    run(
        api,
        f"CREATE TABLE t AS {WIDE_ROWS.format(1_000)}",
        "CREATE VIEW v AS SELECT n AS key, words FROM t WHERE n > 5",
    )
    assert "Lazily read columns: words" in api.column("EXPLAIN SELECT * FROM v ORDER BY key DESC LIMIT 3")
    assert api.column("SELECT key FROM v ORDER BY key LIMIT 2") == [6, 7]


def test_the_query_of_a_view_on_an_encrypted_table_is_not_stored_as_text(binary: Path, tmp_path: Path) -> None:
    write_key(tmp_path / "keys", "main")
    with Node(binary, tmp_path, "--keys", str(tmp_path / "keys")) as node:
        api = Client(node.url)
        api.put_table("t", {"columns": [{"name": "words", "type": "string"}], "encryption": {"key": "main"}})
        run(api, "INSERT INTO t VALUES ('a-secret')", "CREATE VIEW v AS SELECT * FROM t WHERE words = 'a-secret'")
        assert api.count("v") == 1
        assert not [path for path in node.data_dir.rglob("*") if path.is_file() and b"a-secret" in path.read_bytes()]


def test_system_columns_has_the_stored_bytes_of_each(sql_node: Node, api: Client) -> None:
    run(api, f"CREATE TABLE t AS {WIDE_ROWS.format(20_000)}")
    api.optimize("t")
    sizes = dict(api.query("SELECT name, stored_bytes FROM system.columns WHERE table_name = 't'"))
    (total,) = api.column("SELECT file_bytes FROM system.tables")
    assert 0 < sizes["n"] < sizes["words"] / 4 and 0.9 * total < sum(sizes.values()) <= total

"""Who may do what: the right to append, ceilings on a query's limits, and killing a query."""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from harness.client import Client, refusal
from harness.cluster import PATIENT, STILL, Cluster
from harness.commands import Commands
from harness.credentials import token_of, write_tokens
from harness.exchange import Request
from harness.numbered import SPEC, assert_holds, numbered
from harness.waiting import wait_until

GRANTS = {
    "admin": {"rights": "admin"},
    "ann": {"rights": "write"},
    "bob": {"rights": "read"},
    "shipper": {"rights": "append", "tables": ["t"]},
}
FOREVER = "(SELECT sum(value) FROM generate_series(1, 1000000000000))"
# Takes a token's name and a server's number, and returns a client of that server which sends that token.
Connect = Callable[[str, int], Client]


@pytest.fixture
def connect(cluster: Cluster, tmp_path: Path) -> Connect:
    """Starts two servers with the empty table `t` and a limit of 200 s per query. Returns a `Connect`."""
    write_tokens(tmp_path / "tokens.yaml", GRANTS)
    (tmp_path / "config.yaml").write_text("settings: {max_execution_time: 200}")
    cluster.flags |= (
        STILL | PATIENT | {"--tokens": str(tmp_path / "tokens.yaml"), "--config": str(tmp_path / "config.yaml")}
    )
    cluster.start(servers=2, workers=0)
    Client(cluster.urls()[0], token_of("admin")).put_table("t", SPEC)
    return lambda name, server: Client(cluster.urls()[server], token_of(name))


def test_append_right_writes_and_manages_streams_and_nothing_else(
    connect: Connect, eddyline: Commands, tmp_path: Path
) -> None:
    shipper, admin = connect("shipper", 0), connect("admin", 1)
    shipper.append("t", None, numbered([0]))
    for key, kind in enumerate(("committed", "buffered", "pending"), start=1):
        shipper.put_stream("t", kind, kind)
        shipper.append("t", kind, numbered([key]), 0, "here")
        assert shipper.stream("t", kind)["checkpoint"] == "here"
    shipper.flush("t", "buffered", 0)
    shipper.finalize("t", "pending")
    shipper.commit("t", ["pending"])
    shipper.delete_stream("t", "committed")
    (tmp_path / "rows.csv").write_text("k,v\n4,row 4\n")
    eddyline.succeed("load", "--url", shipper.url, "--token", token_of("shipper"), "t", "rows.csv")

    admin.put_table("other", SPEC)
    read = admin.open_read("t")["id"]
    statements = (
        "SELECT 1",
        "SELECT * FROM t",
        "SHOW TABLES",
        "DELETE FROM t",
        "UPDATE t SET v = ''",
        "KILL QUERY 'a'",
    )
    for attempt in (
        *(partial(shipper.query, sql) for sql in statements),
        *(
            partial(shipper.call, "GET", f"/v1/{path}")
            for path in ("tables", "tables/t", "cluster", "tables/other/spec")
        ),
        partial(shipper.open_read, "t"),
        partial(shipper.read_part, "t", read, 0),
        partial(shipper.optimize, "t"),
        partial(shipper.drop_table, "t"),
        partial(shipper.append, "other", None, numbered([0])),
        partial(connect("bob", 0).append, "t", None, numbered([9])),
    ):
        assert refusal(attempt).code == "forbidden", attempt
    assert_holds(admin, range(5))


def test_only_an_admin_lifts_a_limit_of_the_config_or_a_table(connect: Connect) -> None:
    bob, admin = connect("bob", 0), connect("admin", 0)
    admin.put_table("t", SPEC | {"settings": {"max_memory_usage": 50_000_000}})
    admin.put_table("slow", SPEC | {"settings": {"max_execution_time": 900}})
    for source, name, allowed, lifted in (
        ("range(0)", "max_execution_time", 200, (201, 0)),
        ("t", "max_execution_time", 10, (201, 0)),
        ("t", "max_memory_usage", 50_000_000, (50_000_001, 0)),
        ("slow", "max_execution_time", 900, (901, 0)),
        ("slow, t", "max_execution_time", 200, (900,)),
    ):
        sql = f"SELECT count(*) FROM {source}"
        assert bob.column(f"{sql} SETTINGS {name} = {allowed}") == [0]
        for value in lifted:
            for request in ({"sql": f"{sql} SETTINGS {name} = {value}"}, {"sql": sql, "settings": {name: value}}):
                error = refusal(partial(bob.call, "POST", "/v1/query", request))
                assert (error.code, name in error.message) == ("forbidden", True), error
                admin.call("POST", "/v1/query", request)


def test_reply_names_its_query(connect: Connect) -> None:
    bob = connect("bob", 0)
    answered = bob.send(Request("POST", "/v1/query", body=b"SELECT 1")).headers
    failed = refusal(partial(bob.query, "SELECT nothing")).headers
    listed = dict(connect("bob", 1).query("SELECT id, sql FROM system.queries"))
    assert [listed[headers["eddyline-query-id"]] for headers in (answered, failed)] == ["SELECT 1", "SELECT nothing"]


@pytest.mark.parametrize("killer", ["ann", "admin"])
@pytest.mark.parametrize("sql", [f"SELECT {FOREVER}", f"DELETE FROM t WHERE k < {FOREVER}"], ids=["select", "delete"])
def test_query_is_killed_from_any_server_by_its_caller_or_an_admin(
    connect: Connect, background: ThreadPoolExecutor, killer: str, sql: str
) -> None:
    ann, admin = connect("ann", 0), connect("admin", 1)
    ann.append("t", None, numbered([0]))
    outcome = background.submit(refusal, partial(ann.query, sql))
    (victim,) = wait_until(partial(admin.column, f"SELECT id FROM system.queries WHERE sql = '{sql}'"), "the query")

    for server in (0, 1):
        assert refusal(partial(connect("bob", server).query, f"KILL QUERY '{victim}'")).code == "query_not_found"
    assert not outcome.done()
    if killer == "ann":
        assert connect("ann", 1).column(f"/* stop */ kill query '{victim}';") == [True]
    else:
        assert admin.call("DELETE", f"/v1/queries/{victim}") == {"killed": True}

    assert (outcome.result().status, outcome.result().code) == (400, "query_killed")
    assert admin.column(f"SELECT state FROM system.queries WHERE id = '{victim}'") == ["cancelled"]
    again = Request("POST", "/v1/query", body=json.dumps({"sql": "KILL QUERY $id", "params": {"id": victim}}).encode())
    assert ann.send(again).json()["rows"] == [{"killed": False}]
    assert_holds(ann, [0])
    assert ann.change("DELETE FROM t") == 1

"""Metrics by table, and the bound on their number."""

import re
from pathlib import Path

from harness.client import Client, refusal
from harness.cluster import command_line
from harness.exchange import Request
from harness.node import Node
from harness.numbered import SPEC, numbered
from harness.waiting import wait_until

MAX_TABLES = 200


def by_table(client: Client, name: str) -> dict[str, float]:
    text = client.send(Request("GET", "/metrics")).body.decode()
    return {table: float(value) for table, value in re.findall(rf'eddyline_table_{name}{{table="(.*)"}} (.*)', text)}


def test_each_table_has_its_own_figures_until_it_is_dropped(binary: Path, tmp_path: Path) -> None:
    with Node(binary, tmp_path, *command_line({"--role": "stream-server", "--fragment-age": "100ms"})) as node:
        client = Client(node.url)
        client.put_table("hot", SPEC)
        client.put_table("lenient", SPEC | {"input": {"badRows": "divert"}})
        client.append("hot", None, numbered(range(30)))
        refusal(lambda: client.append("hot", None, [{"k": "one"}, {"k": "two"}]))
        client.append("lenient", None, [*numbered([1]), {"k": "two"}])
        for sql in ("SELECT * FROM hot", "SELECT * FROM hot a, hot b, lenient LIMIT 1"):
            client.query(sql)

        wait_until(lambda: by_table(client, "queries_total").get("hot") == 2, "the counts to be reported")
        assert by_table(client, "queries_total") == {"hot": 2, "lenient": 1, "lenient_rejected": 0}
        assert by_table(client, "appended_rows_total") == {"hot": 30, "lenient": 1, "lenient_rejected": 1}
        assert by_table(client, "rejected_rows_total") == {"hot": 2, "lenient": 1, "lenient_rejected": 0}
        for name in ("appended_bytes_total", "query_seconds_total", "store_requests_total", "backlog_age_seconds"):
            wait_until(lambda name=name: by_table(client, name).get("hot"), name)
        stored = client.status("hot")["wosBytes"]
        assert by_table(client, "backlog_bytes")["hot"] == by_table(client, "stored_bytes")["hot"] == stored

        client.drop_table("hot")
        wait_until(
            lambda: "hot" not in by_table(client, "queries_total") | by_table(client, "stored_bytes"), "it to go"
        )


def test_tables_beyond_the_bound_are_counted_together(quiet_node: Node) -> None:
    client, tables = Client(quiet_node.url), MAX_TABLES + 5
    for number in range(tables):
        client.put_table(f"t{number}", SPEC)
        client.append(f"t{number}", None, numbered([1]))

    wait_until(lambda: sum(by_table(client, "appended_rows_total").values()) == tables, "all rows to be counted")
    assert by_table(client, "appended_rows_total")["(other)"] == 5
    wait_until(lambda: len(by_table(client, "stored_bytes")) == MAX_TABLES + 1, "the sizes of all tables")

"""Users' text stays text: it never becomes SQL, a path, a metric's label, a line of the log or a terminal's command."""

import json
import os
import pty
import re
import subprocess
import tty
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pytest

from harness.client import Client, refusal
from harness.cluster import STILL, Cluster, command_line
from harness.commands import Commands
from harness.credentials import write_key
from harness.environment import child_environment
from harness.exchange import NO_REPLY, Request
from harness.node import Node
from harness.services import free_port
from harness.waiting import TIMEOUT_SECONDS, wait_until

# Every test text and name contains this word, so that a search finds where they ended up.
MARK = "zebra"
# Sets the window's title, clears the screen with a 7-bit and an 8-bit sequence, and overwrites the line.
ESCAPES = f"{MARK}\x1b]0;title\x07\x1b[2J\x9b2J\r\x08\x7f"
CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
# Texts that would do harm as SQL or as a path. Each is also a valid name for a column.
NAMES = [
    f"{MARK}'); DROP TABLE tables; --",
    f'{MARK}" OR ""="',
    f"{MARK}\\' OR 1=1 /*",
    f"{MARK} $1 $text ? %s {{}}",
    f"../../{MARK}",
    f"{MARK}' SETTINGS max_execution_time = 'x",
]
TEXTS = [*NAMES, ESCAPES, f'{MARK}\n{{"level":"ERROR","message":"forged"}}\n', f"{MARK}\0after"]
SPEC = {"columns": [{"name": "k", "type": "int64"}, {"name": "v", "type": "string"}]}


@pytest.fixture
def node(binary: Path, tmp_path: Path) -> Iterator[Node]:
    write_key(tmp_path / "keys", f"{MARK}-key")
    with Node(binary, tmp_path, "--keys", str(tmp_path / "keys"), *command_line(STILL)) as started:
        Client(started.url).put_table("t", SPEC)
        yield started


@pytest.fixture
def client(node: Node) -> Client:
    return Client(node.url)


def rows_of(client: Client, sql: str, **params: object) -> Any:
    return client.call("POST", "/v1/query", {"sql": sql, "params": params})["rows"]


def assert_harmless(output: str) -> None:
    assert MARK in output
    assert CONTROL.findall(output) == []


def test_parameter_is_a_value_in_every_kind_of_statement(client: Client) -> None:
    client.append("t", None, [{"k": k, "v": text} for k, text in enumerate([*TEXTS, "bystander"])])
    for k, text in enumerate(TEXTS):
        assert rows_of(client, "SELECT k, '$text' AS v FROM t WHERE v = $text", text=text) == [{"k": k, "v": "$text"}]
        assert rows_of(client, "UPDATE t SET v = v || $text WHERE v = $text", text=text) == [{"rows": 1}]
        assert rows_of(client, "DELETE FROM t WHERE v = $text", text=text * 2) == [{"rows": 1}]
    for sql in ("SELECT * FROM $text", "SELECT * FROM t LIMIT $text", "SELECT * FROM t LIMIT $text BY k"):
        assert refusal(partial(rows_of, client, sql, text="t")).code == "invalid_query"
    assert client.column("SELECT v FROM t") == ["bystander"]


def store_texts(client: Client) -> None:
    """Creates a table with the test texts in its column names, defaults, rows and checkpoints."""
    columns = [{"name": name, "type": "string", "default": name} for name in NAMES]
    spec = {
        "columns": [*columns, {"name": "j", "type": "json", "hints": {f"{MARK}.id": "int64"}}],
        "clusterBy": NAMES[:1],
        "indexes": [{"column": NAMES[4], "type": "bloom"}],
        "projections": [{"name": f"{MARK}-projection", "clusterBy": [NAMES[4]]}],
    }
    client.put_table(MARK, spec)
    for number, text in enumerate(TEXTS):
        client.put_stream(MARK, f"{MARK}-{number}")
        client.append(MARK, f"{MARK}-{number}", [{NAMES[0]: text}], 0, checkpoint=text)
    client.optimize(MARK)


def assert_texts_are_kept(client: Client) -> None:
    assert [stream["checkpoint"] for stream in client.streams(MARK)] == TEXTS
    defaults = {name: name for name in NAMES} | {"j": None}
    assert rows_of(client, f"SELECT * FROM {MARK} ORDER BY 1") == [
        defaults | {NAMES[0]: text} for text in sorted(TEXTS)
    ]


def assert_paths_hold_only_ids(paths: list[str]) -> None:
    assert any(path.endswith(".parquet") for path in paths)
    assert [path for path in paths if MARK in path] == []


def test_text_is_data_in_sqlite_and_no_part_of_a_file_name(node: Node, client: Client, tmp_path: Path) -> None:
    store_texts(client)
    node.terminate()
    node.start()
    assert_texts_are_kept(Client(node.url))
    assert_paths_hold_only_ids([str(path.relative_to(tmp_path)) for path in node.data_dir.rglob("*")])


def test_text_is_data_in_postgres_and_no_part_of_an_object_name(cluster: Cluster) -> None:
    cluster.flags |= STILL
    writer = cluster.add_server()
    store_texts(Client(writer.url))
    writer.terminate()
    client = Client(cluster.add_server().url)
    assert_texts_are_kept(client)
    assert_paths_hold_only_ids(list(cluster.bucket.objects()))
    assert_names_are_refused(client, MARK, TEXTS)


def assert_names_are_refused(client: Client, table: str, texts: list[str]) -> None:
    for text in texts:
        name = quote(text, safe="")
        for call, code in (
            (partial(client.put_table, name, SPEC), "invalid_request"),
            (partial(client.drop_table, name), "invalid_request"),
            (partial(client.put_stream, table, name), "invalid_request"),
            (partial(client.put_table, "u", SPEC | {"encryption": {"key": text}}), "invalid_request"),
            (partial(client.call, "GET", f"/v1/settings?table={name}"), "table_not_found"),
            (partial(client.commit, table, [text]), "stream_not_found"),
            (partial(client.read_part, table, name, 0), "invalid_request"),
            (partial(client.query, 'SELECT * FROM "{}"'.format(text.replace('"', '""'))), "table_not_found"),
        ):
            error = refusal(call)
            assert error.code == code, error
    assert [listed["name"] for listed in client.call("GET", "/v1/tables")["tables"]] == [table]


def test_name_that_is_no_name_is_refused(client: Client) -> None:
    assert_names_are_refused(client, "t", TEXTS)


def test_name_of_a_key_cannot_lead_out_of_its_directory(client: Client, tmp_path: Path) -> None:
    write_key(tmp_path / "other", "key")
    for name in ("../other/key", str(tmp_path / "other" / "key"), ".."):
        assert "key name" in refusal(partial(client.put_table, "u", SPEC | {"encryption": {"key": name}})).message
    client.put_table("u", SPEC | {"encryption": {"key": f"{MARK}-key"}})


def test_metric_labels_hold_no_text_of_a_request(client: Client) -> None:
    assert_names_are_refused(client, "t", TEXTS)
    store_texts(client)
    assert_texts_are_kept(client)
    for request in (Request("GET", f"/{MARK}"), Request(MARK, "/v1/tables"), Request("GET", f"/v1/tables?{MARK}=1")):
        refusal(partial(client.send, request))
    assert client.metric("eddyline_requests_total", code="invalid_request") > len(TEXTS)
    assert MARK not in client.send(Request("GET", "/metrics")).body.decode()


def fail_after_the_result_began(client: Client, text: str) -> None:
    """Runs a query that fails after its result has begun. The node logs that error, whose message quotes `text`."""
    cast = "CAST(CASE WHEN value < 20000 THEN '1' ELSE $text END AS INT)"
    with pytest.raises(NO_REPLY):
        rows_of(client, f"SELECT repeat('a', 200), {cast} AS n FROM unnest(range(30000)) AS r(value)", text=text)


def test_text_forges_no_event_in_the_json_log(node: Node, client: Client) -> None:
    fail_after_the_result_began(client, "".join(TEXTS))
    events = [json.loads(line) for line in node.log().split("\n")[:-1]]
    assert [event["level"] for event in events if MARK in str(event)] == ["WARN"]
    assert "forged" not in [event["message"] for event in events]
    assert "\x1b" not in node.log()


def test_sql_shows_escape_sequences_as_text(client: Client, eddyline: Commands) -> None:
    client.append("t", None, [{"v": ESCAPES}])
    sql = ("sql", "--url", client.url)
    for selected in ("v", "[v] AS list", "named_struct('a', v) AS struct", f'k AS "{ESCAPES}"'):
        assert_harmless(eddyline.succeed(*sql, f"SELECT {selected} FROM t").text)
    assert_harmless(eddyline.succeed(*sql, f"EXPLAIN SELECT k FROM t WHERE v = '{ESCAPES}'").text)
    assert_harmless(eddyline.fail(*sql, "SELECT CAST(v AS INT) FROM t").text)


def test_load_shows_escape_sequences_as_text(client: Client, eddyline: Commands, tmp_path: Path) -> None:
    load = ("load", "--url", client.url)
    (tmp_path / "value.csv").write_text(f'k\n"{ESCAPES}"\n"{ESCAPES}"\n')
    (tmp_path / "field.json").write_text(json.dumps({ESCAPES: 1}))
    (tmp_path / ESCAPES).write_text("k\nnot a number\n")
    for arguments in (
        ("t", "value.csv"),
        ("t", "field.json"),
        ("--create", "u", "field.json"),
        ("t", ESCAPES),
        ("t", f"absent-{ESCAPES}"),
        (ESCAPES, "value.csv"),
    ):
        assert_harmless(eddyline.fail(*load, *arguments).text)


@pytest.mark.parametrize("name", ["csv", "json", "ndjson"])
def test_sql_shows_escape_sequences_as_text_on_a_terminal(binary: Path, tmp_path: Path, name: str) -> None:
    screen, terminal = pty.openpty()
    tty.setraw(terminal)
    with Node(binary, tmp_path) as node:
        command = [str(binary), "sql", "--url", node.url, "--format", name, f"SELECT '{ESCAPES}' AS v"]
        subprocess.run(command, stdout=terminal, env=child_environment(), check=True, timeout=TIMEOUT_SECONDS)
    os.close(terminal)
    shown = b""
    with suppress(OSError):
        while part := os.read(screen, 4096):
            shown += part
    os.close(screen)
    assert_harmless(shown.decode().replace("\r\n", "\n"))


def test_text_forges_no_line_in_the_text_log(binary: Path, tmp_path: Path) -> None:
    address, log = f"127.0.0.1:{free_port()}", tmp_path / "text.log"
    command = [str(binary), "serve", "--listen", address, "--log-format", "text"]
    with log.open("wb") as sink, subprocess.Popen(command, cwd=tmp_path, env=child_environment(), stderr=sink) as node:
        try:
            wait_until(lambda: "listening" in log.read_text(), "the node to listen")
            fail_after_the_result_began(Client(f"http://{address}"), f"{ESCAPES}\nERROR forged")
        finally:
            node.kill()
    text = log.read_bytes().decode()
    assert MARK in text and "\nERROR forged" not in text
    assert_harmless(text)

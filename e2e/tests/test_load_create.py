"""`eddyline load --create` makes the table that the files mean, or none."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pytest

from harness.client import Client, refusal
from harness.commands import Commands
from harness.node import Node

LOG = ["[2026-03-01] started", '"GET /" 200', 'a lone " quote', '"open', "2026-03-01 12:00:00,123 INFO up", "disk full"]
DOUBTFUL = {
    "no header": ("101,2026-03-01,4.5\n102,2026-03-02,5\n", "--header false"),
    "no header, one row": ("ann,4.5\n", "--header false"),
    "no header, years": ("ann,1990,2020\nbob,1985,2021\n", "--header false"),
    "no header, a repeated word": ("ann,oslo\nbob,oslo\n", "--header false"),
    "no header, addresses": ("ann,ann@example.com\nbob,bob@example.com\n", "--header false"),
    "no header, gaps": ("ann,,\nbob,1,2026-03-01\ncy,2,2026-03-02\n", "--header false"),
    "no header, a marked NULL": ("ann,\\N\nbob,1\ncy,2\n", "--header false"),
    "headings above a header of years": ("Details,,Values,\nid,name,2025,2026\n1,x,2,3\n", "title"),
    "headings above the header": ("Details,,,Values,,\na,b,c,d,e,f\n1,x,y,2,3,4\n", "title"),
    "comment as wide as the header": ("#made,today\nk,v\n1,a\n", "comment"),
    "comment above ndjson": ('# made today\n{"k": 1}\n', "comment"),
    "comment above an array": ('// made today\n[\n{"k": 1}]', "comment"),
    "title above ndjson": ('Export\n{"k": 1}\n', "title"),
    **{f"log from line {n}": ("\n".join(LOG[n:] + LOG[:n]) + "\n", "--format lines") for n in range(len(LOG))},
    "log below a greeting": ("starting up\n2026-03-01 12:00:00 INFO up\n", "--format lines"),
    "too few fields": ("k,v\n1,a\n2\n", "1 fields instead of 2"),
    "broken json": ('{"k": 1}\n{"k": \n', "malformed"),
    "ambiguous date": ("day\n03/04/2026\n", "dateOrder"),
}


@pytest.fixture
def client(binary: Path, tmp_path: Path) -> Iterator[Client]:
    with Node(binary, tmp_path) as node:
        yield Client(node.url)


def create(client: Client, eddyline: Commands, table: str, text: str, *flags: str) -> list[str]:
    """Writes `text` to a file, and returns the arguments that load it with `eddyline load --create`."""
    (eddyline.directory / "rows").write_text(text)
    return ["load", "--url", client.url, "--create", *flags, table, "rows"]


def columns(client: Client, table: str) -> dict[str, str]:
    return {column["name"]: column["type"] for column in client.table(table)["spec"]["columns"]}


@pytest.mark.parametrize("name", DOUBTFUL)
def test_doubtful_or_bad_file_is_refused_and_leaves_no_table(client: Client, eddyline: Commands, name: str) -> None:
    text, cause = DOUBTFUL[name]
    assert cause in eddyline.fail(*create(client, eddyline, "t", text)).text
    assert refusal(partial(client.table, "t")).code == "table_not_found"


@pytest.mark.parametrize("flags", [["--primary-key", "k"], ["--primary-key", "k", "--no-atomic"], ["--id", "a/b"]])
def test_failed_load_does_not_shape_the_next(client: Client, eddyline: Commands, flags: list[str]) -> None:
    eddyline.fail(*create(client, eddyline, "t", "k,v\n1,a\n,b\n", *flags))
    eddyline.succeed(*create(client, eddyline, "t", "k,w\nx,1\n"))
    assert columns(client, "t") == {"k": "string", "w": "int64"}


def test_failed_load_leaves_a_table_that_existed(client: Client, eddyline: Commands) -> None:
    eddyline.succeed(*create(client, eddyline, "t", "k\n1\n"))
    eddyline.fail(*create(client, eddyline, "t", "k\nx\n"))
    assert client.column("SELECT k FROM t") == [1]


def test_header_flag_settles_a_doubt(client: Client, eddyline: Commands) -> None:
    text = "101,4.5\n102,5\n"
    eddyline.succeed(*create(client, eddyline, "bare", text, "--header", "false"))
    assert client.query("SELECT * FROM bare ORDER BY 1") == [(101, 4.5), (102, 5.0)]
    eddyline.succeed(*create(client, eddyline, "headed", text, "--header", "true"))
    assert list(columns(client, "headed")) == ["101", "4.5"]


def test_unnamed_column_keeps_its_place(client: Client, eddyline: Commands) -> None:
    eddyline.succeed(*create(client, eddyline, "t", "a,,b,\n1,2,3,\n", "--header", "true"))
    assert list(columns(client, "t")) == ["a", "column2", "b"]


def test_plain_headers_need_no_flag(client: Client, eddyline: Commands) -> None:
    eddyline.succeed(*create(client, eddyline, "years", "country,2025,2026\nNO,5,6.5\n"))
    assert list(columns(client, "years")) == ["country", "2025", "2026"]
    eddyline.succeed(*create(client, eddyline, "remarked", "# one, two, three\n# four\nk,v\n1,a\n"))
    assert client.query("SELECT k, v FROM remarked") == [(1, "a")]


def test_lines_make_one_string_column(client: Client, eddyline: Commands) -> None:
    eddyline.succeed(*create(client, eddyline, "log", "\n".join(LOG), "--format", "lines"))
    assert sorted(client.column("SELECT line FROM log")) == sorted(LOG)
    eddyline.succeed(*create(client, eddyline, "figures", "1\n2\n", "--format", "lines", "--line-column", "text"))
    assert columns(client, "figures") == {"text": "string"}


def test_doubles_printed_with_17_digits_are_floats(client: Client, eddyline: Commands) -> None:
    row = '{"x": 0.10000000000000001, "exact": 0.10000000000000004}\n'
    eddyline.succeed(*create(client, eddyline, "t", row))
    eddyline.succeed(*create(client, eddyline, "t", '{"x": 1.2e-05}\n'))
    assert columns(client, "t") == {"x": "float64", "exact": "decimal(38,17)"}
    assert client.column("SELECT x FROM t ORDER BY x") == [1.2e-05, 0.1]
    eddyline.succeed(*create(client, eddyline, "mixed", "x\n0.10000000000000001\n1.2e-05\n"))
    assert columns(client, "mixed") == {"x": "float64"}


def test_times_of_logs_are_timestamps(client: Client, eddyline: Commands) -> None:
    row = {"common": "01/Mar/2026:12:00:00 +0000", "basic": "20260301T120000Z"}
    eddyline.succeed(*create(client, eddyline, "t", json.dumps(row)))
    assert columns(client, "t") == dict.fromkeys(row, "timestamp")
    assert client.query("SELECT * FROM t") == [("2026-03-01T12:00:00Z",) * 2]

"""`eddyline sql` and `eddyline demo`."""

import csv
import io
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow.parquet
import pytest

from harness.client import Client
from harness.commands import Commands
from harness.node import Node

ROWS = [{"id": 9007199254740993, "note": 'a "quoted", two-line\nnote'}, {"id": 2, "note": "Zürich"}]
SELECT = "SELECT id, note FROM notes ORDER BY id DESC"
PARSERS: dict[str, Callable[[bytes], Any]] = {
    "json": lambda output: json.loads(output)["rows"],
    "ndjson": lambda output: [json.loads(line) for line in output.splitlines()],
    "csv": lambda output: [row | {"id": int(row["id"])} for row in csv.DictReader(io.StringIO(output.decode()))],
    "parquet": lambda output: pyarrow.parquet.read_table(io.BytesIO(output)).to_pylist(),
}


@pytest.fixture(scope="module")
def url(binary: Path, tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    with Node(binary, tmp_path_factory.mktemp("sql")) as node:
        client = Client(node.url)
        client.put_table("notes", {"columns": [{"name": "id", "type": "int64"}, {"name": "note", "type": "string"}]})
        client.append("notes", None, ROWS)
        yield node.url


@pytest.mark.parametrize("name", PARSERS)
def test_sql_prints_nothing_but_the_rows_in_the_format_asked_for(eddyline: Commands, url: str, name: str) -> None:
    assert PARSERS[name](eddyline.succeed("sql", "--url", url, "--format", name, SELECT).stdout) == ROWS


def test_sql_prints_a_table(eddyline: Commands, url: str) -> None:
    lines = eddyline.succeed("sql", "--url", url, "--format", "table", SELECT).stdout.decode().splitlines()
    for cells in (("id", "note"), ("9007199254740993", "quoted"), ("2", "Zürich")):
        assert any(all(cell in line for cell in cells) for line in lines), cells


def test_sql_reads_the_query_from_standard_input(eddyline: Commands, url: str) -> None:
    script = b"SELECT min(id) AS low, ';' AS mark\nFROM notes;\n"
    output = eddyline.succeed("sql", "--url", url, "--format", "ndjson", stdin=script).stdout
    assert PARSERS["ndjson"](output) == [{"low": 2, "mark": ";"}]


def test_sql_reports_a_bad_query_on_standard_error(eddyline: Commands, url: str) -> None:
    outcome = eddyline.fail("sql", "--url", url, "--format", "csv", "SELECT absent FROM notes")
    assert b"absent" in outcome.stderr
    assert outcome.stdout == b""


def test_demo_compares_eager_with_lazy_and_leaves_nothing_behind(eddyline: Commands, tmp_path: Path) -> None:
    output = eddyline.succeed("demo").text.lower()
    assert "eager" in output and "lazy" in output
    assert list(tmp_path.iterdir()) == []

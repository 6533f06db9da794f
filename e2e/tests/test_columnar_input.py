"""Arrow and Parquet files of other writers keep their values, over HTTP and through `eddyline load`."""

import gzip
import io
import json
import struct
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from harness.client import Client, refusal
from harness.commands import Commands
from harness.exchange import Request
from harness.node import Node

ID = uuid.UUID("0f1e2d3c-4b5a-4978-8796-a5b4c3d2e1f0")
ID_IN_BASE64 = "Dx4tPEtaSXiHlqW0w9Lh8A=="
TIMES = [datetime(9999, 12, 31, 23, 59, 59, 999_999), datetime(1, 1, 1), datetime(2026, 1, 1)]
TIMES_IN_UTC = ["9999-12-31T23:59:59.999999Z", "0001-01-01T00:00:00Z", "2026-01-01T00:00:00Z"]
Write = Callable[[Any], bytes]


@pytest.fixture(scope="module")
def client(binary: Path, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Client]:
    with Node(binary, tmp_path_factory.mktemp("columnar")) as node:
        yield Client(node.url)
        assert "panicked" not in node.log()


@dataclass(frozen=True)
class Sender:
    """Sends files with the columns `k` and `v` to new tables."""

    client: Client
    eddyline: Commands

    def values(self, body: bytes, kind: str) -> list[Any]:
        posted, loaded = self._new_table(kind), self._new_table(kind)
        self._post(posted, body)
        self.eddyline.succeed(*self._load(loaded, body))
        assert self._values(posted) == self._values(loaded)
        return self._values(posted)

    def created(self, body: bytes) -> tuple[str, list[Any]]:
        """Loads `body` with `--create`, and returns the type and the values of the column `v`."""
        table = f"t{uuid.uuid4().hex}"
        self.eddyline.succeed(*self._load(table, body), "--create")
        return self.client.table(table)["spec"]["columns"][1]["type"], self._values(table)

    def refused(self, body: bytes, kind: str) -> str:
        table = self._new_table(kind)
        error = refusal(partial(self._post, table, body))
        assert error.message in self.eddyline.fail(*self._load(table, body)).text
        assert (error.status, self.client.count(table)) == (400, 0)
        return error.message

    def _new_table(self, kind: str) -> str:
        table = f"t{uuid.uuid4().hex}"
        self.client.put_table(table, {"columns": [{"name": "k", "type": "int64"}, {"name": "v", "type": kind}]})
        return table

    def _post(self, table: str, body: bytes) -> None:
        self.client.send(Request("POST", f"/v1/tables/{table}/rows", body=body))

    def _load(self, table: str, body: bytes) -> list[str]:
        (self.eddyline.directory / "rows").write_bytes(body)
        return ["load", "--url", self.client.url, table, "rows"]

    def _values(self, table: str) -> list[Any]:
        return self.client.column(f"SELECT v FROM {table} ORDER BY k")


@pytest.fixture
def sender(client: Client, eddyline: Commands) -> Sender:
    return Sender(client, eddyline)


def numbered(values: Any) -> Any:
    return pa.table({"k": pa.array(range(len(values)), pa.int64()), "v": values})


def parquet(values: Any, **options: object) -> bytes:
    """Returns a Parquet file of `values`. By default it embeds no Arrow schema, like files from other writers."""
    sink = io.BytesIO()
    pq.write_table(numbered(values), sink, **({"store_schema": False} | options))
    return sink.getvalue()


def arrow_file(values: Any, **options: object) -> bytes:
    sink, table = io.BytesIO(), numbered(values)
    with pa.ipc.new_file(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=2)
    return sink.getvalue()


def list_of(values: Any) -> Any:
    return pa.ListArray.from_arrays([0, len(values)], values)


def large_list_of(values: Any) -> Any:
    return pa.LargeListArray.from_arrays([0, len(values)], values)


def map_of(values: Any) -> Any:
    return pa.MapArray.from_arrays([0, len(values)], [f"key{n}" for n in range(len(values))], values)


def uuids(*values: uuid.UUID | None) -> Any:
    return pa.array([value and value.bytes for value in values], pa.binary(16)).cast(pa.uuid())


def documents(*values: str | None) -> Any:
    return pa.array(values, pa.string()).cast(pa.json_())


in_each_format = pytest.mark.parametrize(
    "write", [parquet, partial(parquet, store_schema=True), arrow_file], ids=["parquet", "parquet of arrow", "arrow"]
)


@pytest.mark.parametrize("store_schema", [False, True])
def test_int96_keeps_the_years_1_to_9999_at_any_depth(sender: Sender, store_schema: bool) -> None:
    write = partial(parquet, use_deprecated_int96_timestamps=True, store_schema=store_schema)
    times, expected = pa.array([*TIMES, None], pa.timestamp("us")), [*TIMES_IN_UTC, None]
    assert sender.values(write(times), "timestamp") == expected
    nested = list_of(pa.StructArray.from_arrays([times], ["t"]))
    assert sender.created(write(nested)) == ("list<struct<t timestamp>>", [[{"t": time} for time in expected]])
    assert sender.values(write(map_of(times[:1])), "json") == [{"key0": expected[0]}]


@pytest.mark.parametrize("seconds", [253_402_300_800, 2**64 // 10**6], ids=["year 10000", "wraps round to 1970"])
def test_int96_beyond_the_year_9999_is_refused(sender: Sender, seconds: int) -> None:
    body = parquet(pa.array([seconds], pa.timestamp("s")), use_deprecated_int96_timestamps=True)
    assert "9999" in sender.refused(body, "timestamp")


@pytest.mark.parametrize("compression", [None, "lz4", "zstd"])
def test_arrow_file_is_read_by_its_footer(sender: Sender, compression: str | None) -> None:
    words = ["a", "b", None, "a", "c"]
    body = arrow_file(pa.array(words).dictionary_encode(), compression=compression)
    # Rewrite the file as Polars writes it: the leading schema lacks the marker and length that an Arrow stream has.
    assert body[8:12] == b"\xff" * 4
    (length,) = struct.unpack_from("<i", body, 12)
    body = body[:8] + body[16 : 16 + length] + bytes(8) + body[16 + length :]
    assert pa.ipc.open_file(body).read_all()["v"].to_pylist() == words
    assert sender.values(body, "string") == words
    assert sender.values(gzip.compress(body), "string") == words


def test_arrow_file_without_its_footer_is_refused(sender: Sender) -> None:
    assert "cut short" in sender.refused(arrow_file(pa.array([1, 2, 3]))[:-20], "int64")


@in_each_format
def test_files_joined_end_to_end_are_refused(sender: Sender, write: Write) -> None:
    assert "several files" in sender.refused(write(pa.array(["a"])) + write(pa.array(["b"])), "string")


@in_each_format
def test_uuid_is_a_uuid_unless_its_column_is_text_or_bytes(sender: Sender, write: Write) -> None:
    ids = uuids(ID, None)
    assert sender.values(write(ids), "string") == [str(ID), None]
    assert sender.values(write(ids), "bytes") == [ID_IN_BASE64, None]
    assert sender.created(write(ids)) == ("uuid", [str(ID), None])
    assert sender.created(write(large_list_of(ids))) == ("list<uuid>", [[str(ID), None]])
    assert sender.values(write(list_of(ids)), "list<bytes>") == [[ID_IN_BASE64, None]]
    assert sender.created(write(map_of(ids))) == ("json", [{"key0": str(ID), "key1": None}])


@in_each_format
def test_json_is_json_unless_its_column_is_a_string(sender: Sender, write: Write) -> None:
    text = json.dumps({"a": [1]}, indent=2)
    texts, expected = documents(text, None), [{"a": [1]}, None]
    assert sender.created(write(texts)) == ("json", expected)
    assert sender.values(write(texts), "string") == [text, None]
    assert sender.created(write(large_list_of(texts))) == ("list<json>", [expected])
    assert sender.values(write(list_of(texts)), "list<string>") == [[text, None]]
    both = pa.StructArray.from_arrays([texts[:1], uuids(ID)], ["j", "u"])
    assert sender.created(write(both)) == ("struct<j json, u uuid>", [{"j": expected[0], "u": str(ID)}])
    assert "malformed" in sender.refused(write(list_of(documents("{"))), "list<json>")


def six_rows(in_footer: int = 6, in_row_group: int = 6) -> bytes:
    """Returns a Parquet file of six rows, whose footer and row group claim the given row counts.

    In the Thrift metadata, a count is the byte 0x16, then twice the count, then the next field's tag.
    """
    body = parquet(pa.array(list("abcdef")), write_statistics=False)
    for next_tag, count in ((b"\x19\x1c", in_footer), (b"\x26", in_row_group)):
        before, found, after = body.rpartition(b"\x16\x0c" + next_tag)
        assert found
        body = before + bytes([0x16, 2 * count]) + next_tag + after
    metadata = pq.read_metadata(io.BytesIO(body))
    assert (metadata.num_rows, metadata.row_group(0).num_rows) == (in_footer, in_row_group)
    return body


@pytest.mark.parametrize("total", [0, 2, 60])
def test_parquet_has_the_rows_of_its_row_groups_whatever_its_total(sender: Sender, total: int) -> None:
    assert sender.values(six_rows(in_footer=total), "string") == list("abcdef")


@pytest.mark.parametrize("rows", [0, 2, 60])
def test_row_group_that_disagrees_with_its_pages_is_refused(sender: Sender, rows: int) -> None:
    assert f"declare {rows} rows" in sender.refused(six_rows(rows, rows), "string")


def test_parquet_without_rows_loads_none(sender: Sender) -> None:
    assert sender.values(parquet(pa.array([], pa.string())), "string") == []

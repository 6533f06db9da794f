"""Flips one bit of an embedded node's data. An error or `verify` must name the object, and no answer may be wrong."""

from collections.abc import Iterator
from pathlib import Path

import pytest

from harness.client import ApiError, Client, refusal
from harness.cluster import PATIENT, STILL, command_line
from harness.commands import Commands
from harness.directory import DataDirectory
from harness.node import Node, StartError
from harness.numbered import SPEC, numbered

INDEXED = SPEC | {
    "indexes": [{"column": "k", "type": "bloom"}, {"column": "v", "type": "text"}],
    "projections": [{"name": "by_v", "clusterBy": ["v"]}],
    # A DELETE then leaves no second file with the deleted row.
    "undoWindow": "0s",
}
KEYS, DELETED = range(20), 3
ALL_ROWS = "SELECT k, v FROM t ORDER BY k"
ANSWERS = {
    ALL_ROWS: [(key, f"row {key}") for key in KEYS if key != DELETED],
    "SELECT k FROM t WHERE k = 7 AND has_token(v, '7')": [(7,)],
}
HEADER_BYTES = 5
FLIPS_PER_OBJECT = 25


@pytest.fixture
def node(binary: Path, tmp_path: Path) -> Iterator[Node]:
    """Yields a node whose rows are in one log entry. It converts nothing, and has no cache that could hide damage."""
    flags = {"--role": "stream-server", "--cache-memory": "0", **STILL, **PATIENT}
    with Node(binary, tmp_path, *command_line(flags)) as started:
        Client(started.url).put_table("t", INDEXED)
        Client(started.url).append("t", None, numbered(KEYS))
        yield started


@pytest.fixture
def data(node: Node) -> DataDirectory:
    return DataDirectory(node.data_dir)


def flipped(content: bytes, position: int, bit: int = 0) -> bytes:
    damaged = bytearray(content)
    damaged[position] ^= 1 << bit
    return bytes(damaged)


def make_masked_file(node: Node) -> None:
    assert Client(node.url).change(f"DELETE FROM t WHERE k = {DELETED}") == 1


def assert_is_reported(node: Node, eddyline: Commands, name: str) -> None:
    node.start()
    error = refusal(lambda: Client(node.url).query(ALL_ROWS))
    assert error.code == "data_damaged" and name in error.message
    assert name in eddyline.fail("verify", "t", "--url", node.url).text


@pytest.mark.parametrize("position", [16, -1], ids=["header", "block"])
def test_bit_in_the_last_entry_of_a_sealed_log_is_damage_and_not_a_torn_write(
    node: Node, data: DataDirectory, eddyline: Commands, position: int
) -> None:
    node.terminate()
    log = data.only(".log")
    log.write_bytes(flipped(log.read_bytes(), position))
    before = data.row_objects()
    assert_is_reported(node, eddyline, log.name)
    assert refusal(lambda: Client(node.url).optimize("t")).code == "data_damaged"
    assert data.row_objects() == before


@pytest.mark.parametrize("suffix", [".parquet", ".index"])
def test_bit_in_any_part_of_a_file_or_its_index_is_found_by_verify(
    node: Node, data: DataDirectory, suffix: str
) -> None:
    make_masked_file(node)
    client, path = Client(node.url), data.only(suffix)
    intact, failed_queries = path.read_bytes(), 0
    for position in [*range(HEADER_BYTES), *range(HEADER_BYTES, len(intact), len(intact) // FLIPS_PER_OBJECT)]:
        path.write_bytes(flipped(intact, position, position % 8))
        problems = client.call("POST", "/v1/tables/t/verify")["problems"]
        assert any(path.name in problem for problem in problems), (position, problems)
        for sql, answer in ANSWERS.items():
            try:
                assert client.query(sql) == answer, position
            except ApiError as error:
                assert error.code == "data_damaged" and path.name in error.message, position
                failed_queries += 1
    assert failed_queries > 0, "no query read a damaged byte"

    path.write_bytes(intact)
    assert {sql: client.query(sql) for sql in ANSWERS} == ANSWERS
    client.verify("t")


@pytest.mark.parametrize("record", ["summary", "mask"])
def test_bit_in_a_record_of_the_catalog_fails_only_its_table(
    node: Node, data: DataDirectory, eddyline: Commands, record: str
) -> None:
    make_masked_file(node)
    node.terminate()
    ((file, intact),) = data.sql(f"SELECT id, {record} FROM files")
    data.sql(f"UPDATE files SET {record} = ?", flipped(intact, len(intact) // 2))
    names = {"summary": f"summary of {data.only('.parquet')}", "mask": f"mask of file {file}"}
    assert_is_reported(node, eddyline, names[record])

    client = Client(node.url)
    client.put_table("other", SPEC)
    client.append("other", None, numbered(KEYS))
    client.optimize("other")
    assert client.count("other") == len(KEYS)


@pytest.mark.parametrize("at", [b"{", b"catalog"], ids=["syntax", "key"])
def test_bit_that_garbles_the_marker_stops_the_start(node: Node, data: DataDirectory, at: bytes) -> None:
    node.terminate()
    intact = data.marker.read_bytes()
    data.marker.write_bytes(flipped(intact, intact.index(at)))
    before = data.objects(), data.marker.read_bytes()
    with pytest.raises(StartError, match=r"eddyline\.json is damaged"):
        node.start()
    assert (data.objects(), data.marker.read_bytes()) == before


def test_bit_in_the_catalog_id_of_the_marker_gives_an_error_that_names_it(node: Node, data: DataDirectory) -> None:
    node.terminate()
    intact, key = data.marker.read_bytes(), b'"catalog":"'
    data.marker.write_bytes(flipped(intact, intact.index(key) + len(key)))
    with pytest.raises(StartError, match=r"eddyline\.json"):
        node.start()

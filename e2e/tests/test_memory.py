"""A short run of the strain checks in a real cgroup, and the limits on spilling."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pytest

from harness.cgroup import confined_node
from harness.client import Client, refusal
from harness.disk import small_disk
from harness.node import Node
from harness.numbered import SPEC, numbered
from strain.memory import MIB, Confined

LIMIT_BYTES = 512 * MIB
LARGE_SORT = """
    SELECT max(n) FROM (SELECT row_number() OVER (ORDER BY repeat(md5(value::text), 30)) n FROM range(100000)) x
    SETTINGS max_memory_usage = 20000000
"""


@pytest.fixture
def confined(binary: Path, tmp_path: Path) -> Iterator[Confined]:
    with confined_node(binary, tmp_path, LIMIT_BYTES) as (node, group):
        assert Client(node.url).metric("eddyline_memory_limit_bytes") == LIMIT_BYTES
        yield Confined(node, group)


def test_hungry_queries_kill_nothing(confined: Confined) -> None:
    confined.load(log_rows=50_000, texts=3_000)
    confined.run_cases()
    confined.run_hungry_queries(range(48), seconds=4)


def test_queries_that_can_spill_finish_beside_each_other(confined: Confined) -> None:
    confined.check_spilling(rows=600_000, at_once=2)


def test_reported_peak_is_what_the_kernel_sees(confined: Confined) -> None:
    confined.check_peaks(rows=500_000)


def test_join_on_wide_rows_is_answered_in_small_batches(confined: Confined) -> None:
    """The join must produce small batches, because a full-sized batch of these rows would take 4 GB."""
    wide = "(SELECT repeat('w', 500000) || value AS v, value AS k FROM range(2))"
    sql = f"SELECT sum(length(v) + value - value) FROM {wide} w JOIN range(8200) ON value % 2 = k"
    assert confined.client.column(sql) == [8200 * 500_001]


def test_sort_of_wide_rows_finishes(confined: Confined) -> None:
    rows = "SELECT repeat(value::text, 150) AS v FROM range(100000, 500000)"
    assert confined.client.column(f"SELECT sum(length(v)) FROM ({rows} ORDER BY v OFFSET 1) x") == [399_999 * 900]


def test_function_that_needs_far_more_than_its_result_is_refused_in_time(confined: Confined) -> None:
    with confined.watched("array_distinct"):
        sql = "SELECT cardinality(array_distinct(range(value, 8000000))) FROM range(1)"
        assert refusal(partial(confined.client.query, sql)).code == "query_limit_exceeded"
    sql = "SELECT sum(cardinality(array_distinct(array_repeat(value, 300)))) FROM range(8192)"
    assert confined.client.column(sql) == [8192]


def test_long_constant_list_stays_out_of_the_plan(confined: Confined) -> None:
    sql = "SELECT count(*) FROM (SELECT unnest(range(1000000))) x"
    assert sum(map(len, confined.client.column(f"EXPLAIN {sql}"))) < 10_000
    assert confined.client.column(sql) == [1_000_000]


def test_spill_has_a_limit(binary: Path, tmp_path: Path) -> None:
    with Node(binary, tmp_path / "roomy") as node:
        assert Client(node.url).column(LARGE_SORT) == [100_000]
    with Node(binary, tmp_path / "tight", "--spill-bytes", "10Mi") as node:
        error = refusal(partial(Client(node.url).query, LARGE_SORT))
        assert (error.code, "--spill-bytes" in error.message) == ("query_limit_exceeded", True), error


def test_spill_stops_before_the_disk_is_full(binary: Path, tmp_path: Path) -> None:
    with (
        small_disk(tmp_path / "disk") as disk,
        Node(disk.launcher(binary), tmp_path, "--data-dir", str(disk.path / "data")) as node,
    ):
        client = Client(node.url)
        client.put_table("t", SPEC)
        # The error code shows that spilling stopped in time. A full disk would give `unavailable` instead.
        assert refusal(partial(client.query, LARGE_SORT)).code == "query_limit_exceeded"
        client.append("t", None, numbered([0]))

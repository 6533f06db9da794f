"""Conversion, merging and clean-up change no answer, whatever happens to a worker."""

import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import duckdb
import pytest

from harness.client import Api, Client, RetryingClient, refusal
from harness.cluster import PATIENT, STILL, Cluster, command_line
from harness.exchange import Reply, Request
from harness.node import Node
from harness.numbered import SPEC, assert_holds, numbered
from harness.proxy import Forward, Hold, is_file_get, is_file_put
from harness.waiting import wait_until

JOBS = "eddyline_compaction_jobs_total"
EAGER = {"--fragment-age": "100ms", "--idle-after": "1s"}
# The most files that 10,000 rows can end up in. An idle table is merged until each run is four times the size of all
# smaller runs together. So each further run multiplies the total by 5, and 5 ** 6 > 10,000.
HANDFUL = 6
WRITERS = 64


def append_one_by_one_and_settle(clients: list[Client]) -> None:
    keys, first = random.Random(1).sample(range(10_000), 10_000), clients[0]
    first.put_table("t", SPEC)

    def append(key: int) -> Reply:
        return clients[key % len(clients)].append("t", None, numbered([key]))

    # Each round is converted before the next begins, so there are more than `HANDFUL` files to merge.
    for start in range(0, 10_000, 1_000):
        with ThreadPoolExecutor(WRITERS) as writers:
            replies = list(writers.map(append, keys[start : start + 1_000]))
        assert [reply.json()["rows"] for reply in replies] == [1] * 1_000
        wait_until(lambda: first.status("t")["wosBytes"] == 0, "conversion")
    wait_until(lambda: first.status("t")["rosFiles"] <= HANDFUL, "the files to be merged")


def test_one_row_appends_settle_into_few_files_in_one_process(binary: Path, tmp_path: Path) -> None:
    with Node(binary, tmp_path, *command_line(EAGER | PATIENT)) as node:
        client = Client(node.url)
        append_one_by_one_and_settle([client])
        assert_holds(client, range(10_000))
        client.verify("t")


def test_one_row_appends_settle_into_few_files_in_a_cluster(cluster: Cluster) -> None:
    cluster.flags |= EAGER | PATIENT
    cluster.start(servers=2, workers=2)
    clients = cluster.clients()
    append_one_by_one_and_settle(clients)
    assert_holds(clients[1], range(10_000))
    clients[1].verify("t")


def test_every_count_is_exact_while_conversion_runs(cluster: Cluster) -> None:
    cluster.flags |= EAGER | PATIENT
    cluster.start(servers=2, workers=0)
    conversion = Hold(is_file_put)
    cluster.add_worker(conversion)
    clients, keys = cluster.clients(), []
    clients[0].put_table("t", SPEC)

    def append_until(condition: Callable[[], object], what: str) -> None:
        def step() -> object:
            is_met = condition()
            keys.append(len(keys))
            clients[len(keys) % 2].append("t", None, numbered(keys[-1:]))
            for client in clients:
                assert_holds(client, keys)
            return is_met

        wait_until(step, what)

    append_until(lambda: conversion.requests, "a conversion to begin")
    conversion.release()
    append_until(lambda: cluster.metric(JOBS, kind="convert", outcome="published") >= 5, "some conversions")
    clients[0].verify("t")


def write_three_files(client: Api, **options: str) -> None:
    """Creates the table `t` with the keys 0 to 299, in three overlapping files. No worker may be running yet."""
    client.put_table("t", {**SPEC, **options})
    for first in range(3):
        client.append("t", None, numbered([-1, *range(first, 300, 3)]))
        # Unlike `optimize`, a DELETE converts the log and merges nothing.
        assert client.change("DELETE FROM t WHERE k = -1") == 1
    assert client.status("t")["rosFiles"] == 3


def assert_bucket_has_only_listed_files(cluster: Cluster, client: Api) -> None:
    """Asserts that the bucket's `ros/` has just the files in `system.files`, and their indexes of the same stem."""
    listed = {Path(path).with_suffix("") for path in client.column("SELECT path FROM system.files")}
    assert {Path(name).with_suffix("") for name in cluster.bucket.objects("ros/")} == listed


@pytest.mark.parametrize("merge_ends", ["between the deletes", "after the deletes"])
def test_overlapping_deletes_during_a_merge_remove_their_union(
    cluster: Cluster, background: ThreadPoolExecutor, merge_ends: str
) -> None:
    cluster.flags |= STILL | PATIENT
    scan, merge = Hold(is_file_get), Hold(is_file_put)
    writer, slow, other = (Client(cluster.add_server(fault).url) for fault in (None, scan, None))
    write_three_files(writer)
    cluster.flags |= EAGER
    cluster.add_worker(merge)
    merge.wait_for_request()

    def wait_for_queue(length: int) -> None:
        turns = "SELECT count(*) FROM leases WHERE is_turn = 1"
        wait_until(lambda: cluster.catalog.number(turns) == length, f"{length} changes to be under way")

    first = background.submit(slow.change, "DELETE FROM t WHERE k >= 10 AND k < 30")
    scan.wait_for_request()
    if merge_ends == "between the deletes":
        merge.release()
        wait_for_queue(2)
    second = background.submit(other.change, "DELETE FROM t WHERE k >= 20 AND k < 45")
    wait_for_queue(3 if merge_ends == "between the deletes" else 2)
    assert_holds(writer, range(300))
    scan.release()
    assert (first.result(), second.result()) == (20, 15)

    left = [*range(10), *range(45, 300)]
    assert_holds(writer, left)
    merge.release()
    wait_until(lambda: cluster.metric(JOBS, kind="merge"), "the merge to end")
    # The merge did not have to start over.
    assert cluster.metric(JOBS, kind="merge", outcome="published") == 1
    assert writer.column("SELECT path FROM system.files") == [merge.requests[0].target.split("/", 3)[-1]]
    for client in cluster.clients():
        assert_holds(client, left)
    writer.verify("t")


@pytest.mark.parametrize("silence", [Node.kill, Node.pause], ids=["killed", "paused"])
def test_worker_that_stops_during_a_merge_loses_only_its_own_work(
    cluster: Cluster, silence: Callable[[Node], None]
) -> None:
    cluster.flags |= STILL
    cluster.add_server()
    client, replies = RetryingClient(cluster.urls), Hold(is_file_put)
    # Rows that are kept for an undo would be further objects in the bucket.
    write_three_files(client, undoWindow="0s")

    def store_but_delay_the_reply(request: Request, forward: Forward) -> Reply | None:
        reply = forward(request)
        return replies(request, lambda _: reply)

    cluster.flags |= EAGER
    worker = cluster.add_worker(store_but_delay_the_reply)
    target = replies.wait_for_request().target
    (orphan,) = (name for name in cluster.bucket.objects("ros/") if target.endswith(name))
    silence(worker)

    client.change("DELETE FROM t WHERE k < 10")
    cluster.add_worker()
    wait_until(lambda: client.status("t")["rosFiles"] == 1, "another worker to merge the files")
    wait_until(lambda: orphan not in cluster.bucket.objects("ros/"), "the orphan to be collected")
    assert_holds(client, range(10, 300))

    replies.release()
    if worker.running:
        worker.resume()
        wait_until(lambda: cluster.metric(JOBS, [worker], kind="merge"), "the paused worker to end its job")
        assert cluster.metric(JOBS, [worker], outcome="published") == 0
    cluster.wait_until_settled()
    assert_bucket_has_only_listed_files(cluster, client)
    assert_holds(client, range(10, 300))
    client.verify("t")


def test_damaged_fragment_blocks_no_other_table(cluster: Cluster) -> None:
    cluster.flags |= STILL | PATIENT | {"--fragment-age": "100ms"}
    client = Client(cluster.add_server().url)
    # A healthy table comes before and after the damaged one, whether a worker orders tables by name or by age.
    for table in ("before", "damaged", "later"):
        client.put_table(table, SPEC)
    client.append("damaged", None, numbered(range(100)))
    client.verify("damaged")
    entries = {name: cluster.bucket.read(name) for name in cluster.bucket.objects("wos/")}
    name, intact = max(entries.items(), key=lambda entry: len(entry[1]))
    half = len(intact) // 2
    cluster.bucket.write(name, intact[:half] + bytes(byte ^ 0xFF for byte in intact[half:]))

    cluster.add_worker()
    wait_until(lambda: cluster.metric(JOBS, kind="convert", outcome="failed"), "the conversion to fail")
    for table in ("before", "later"):
        client.append(table, None, numbered(range(100)))
    wait_until(lambda: client.status("before")["rosFiles"] and client.status("later")["rosFiles"], "conversions")

    # A new server has nothing cached, so it must read from the bucket.
    reader = Client(cluster.add_server().url)
    assert_holds(reader, range(100), "before")
    assert_holds(reader, range(100), "later")
    assert refusal(lambda: reader.query("SELECT * FROM damaged")).code == "data_damaged"
    assert reader.call("POST", "/v1/tables/damaged/verify")["problems"]

    cluster.bucket.write(name, intact)
    client.optimize("damaged")
    assert_holds(client, range(100), "damaged")


def catalog_sizes(cluster: Cluster) -> list[str]:
    tables = cluster.catalog.sql("SELECT tablename FROM pg_tables WHERE schemaname = current_schema() ORDER BY 1")
    assert "files" in tables
    return cluster.catalog.sql("".join(f"SELECT '{table}', count(*) FROM {table};" for table in tables))


def test_history_leaves_nothing_in_catalog_or_bucket(cluster: Cluster) -> None:
    cluster.flags |= STILL | PATIENT
    cluster.start(servers=2, workers=1)
    first, second = cluster.clients()
    first.put_table("t", SPEC)

    def make_history(keys: range) -> None:
        first.put_table("dropped", SPEC)
        for table in ("t", "dropped"):
            first.put_stream(table, "abandoned", "pending")
            second.append(table, "abandoned", numbered([-1]))
            first.append(table, None, numbered([-2, *keys]))
            read = second.open_read(table)["id"]
            assert second.change(f"DELETE FROM {table} WHERE k = -2") == 1
            assert first.change(f"UPDATE {table} SET v = concat('row ', k) WHERE k = {keys[0]}") == 1
            if table == "t":
                first.close_read(table, read)
                first.call("DELETE", f"/v1/tables/{table}/streams/abandoned")
                second.optimize(table)
        # The table is dropped while it has files, an open log, a stream and an open read.
        first.append("dropped", None, numbered(keys))
        second.purge_table("dropped")

    def settled_sizes() -> list[str]:
        cluster.wait_until_settled()
        # What clean-up changed waits in the catalog for the journal's next entry, which any PUT writes.
        first.put_table("t", SPEC)
        return catalog_sizes(cluster)

    make_history(range(10))
    sizes = settled_sizes()
    make_history(range(10, 20))
    make_history(range(20, 30))

    assert settled_sizes() == sizes
    assert_bucket_has_only_listed_files(cluster, first)
    # Each log leaves just one object behind: the seal that fences its writer.
    logs = [Path(name).parent for name in cluster.bucket.objects("wos/")]
    assert len(logs) == len(set(logs))
    assert not any(b"row " in cluster.bucket.read(name) for name in cluster.bucket.objects("wos/"))
    assert_holds(first, range(30))
    first.verify("t")


def test_duckdb_reads_the_merged_files_of_a_bucket(cluster: Cluster, tmp_path: Path) -> None:
    cluster.flags |= STILL | PATIENT
    client = Client(cluster.add_server().url)
    write_three_files(client)
    client.put_table("t", {**SPEC, "indexes": [{"column": "v", "type": "bloom"}]})
    assert client.change("DELETE FROM t WHERE k >= 200") == 100
    assert client.change("UPDATE t SET v = 'changed' WHERE k = 0") == 1
    client.optimize("t")

    (path,) = client.column("SELECT path FROM system.files WHERE table_name = 't'")
    copy = tmp_path / "copy.parquet"
    copy.write_bytes(cluster.bucket.read(path))
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        stored = connection.read_parquet(str(copy))
        assert stored.select("k", "v").fetchall() == [(0, "changed"), *((k, f"row {k}") for k in range(1, 200))]
        assert stored.filter("v = 'row 7'").select("k").fetchall() == [(7,)]

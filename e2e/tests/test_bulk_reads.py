"""A bulk read is one snapshot, in parts that any server can serve from any offset."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pyarrow as pa

from harness.client import Client, refusal
from harness.cluster import PATIENT, STILL, Cluster
from harness.numbered import SPEC, assert_holds, numbered
from harness.waiting import wait_until


def fetch(client: Client, read: Any, part: int, offset: int = 0) -> pa.Table:
    return pa.ipc.open_stream(client.read_part("t", read["id"], part, offset)).read_all()


def test_pyarrow_reads_the_parts_in_parallel(cluster: Cluster, background: ThreadPoolExecutor) -> None:
    cluster.flags |= STILL | PATIENT
    cluster.start(servers=2, workers=0)
    clients = cluster.clients()
    clients[0].put_table("t", SPEC)
    clients[0].append("t", None, numbered(range(20_000)))
    assert clients[0].change("DELETE FROM t WHERE k < 100") == 100
    clients[1].append("t", None, numbered(range(20_000, 30_000)))

    read = clients[0].open_read("t", columns=["v", "k"], filter="k % 3 = 0", maxParts=3)
    assert read["parts"] == 3
    parts = list(background.map(lambda part: fetch(clients[part % 2], read, part), range(3)))

    whole = pa.concat_tables(parts)
    assert (whole.schema.names, whole.schema.field("k").type) == (["v", "k"], pa.int64())
    assert whole.sort_by("k").to_pylist() == numbered(range(102, 30_000, 3))
    for number, part in enumerate(parts):
        assert part.num_rows > 0
        for offset in (part.num_rows // 2, part.num_rows):
            assert fetch(clients[1 - number % 2], read, number, offset).to_pylist() == part[offset:].to_pylist()


def test_read_resumes_on_another_server_after_delete_merge_and_clean_up(cluster: Cluster) -> None:
    cluster.flags |= STILL | PATIENT
    cluster.start(servers=2, workers=1)
    opener, changer = cluster.clients()
    opener.put_table("t", SPEC)
    opener.append("t", None, numbered(range(0, 100, 2)))
    opener.optimize("t")
    (old_file,) = opener.column("SELECT path FROM system.files")
    opener.append("t", None, numbered(range(1, 100, 2)))

    read = opener.open_read("t")
    rows = fetch(opener, read, 0).to_pylist()
    assert sorted(rows, key=lambda row: row["k"]) == numbered(range(100))
    opener.append("t", None, numbered([100]))
    cluster.servers[0].terminate()

    assert changer.change("DELETE FROM t WHERE k < 90") == 90
    changer.optimize("t")
    assert old_file not in changer.column("SELECT path FROM system.files")

    # Garbage is collected oldest first. So once the file of `witness` is gone, any older garbage that remains is there
    # only because the read pins it.
    changer.put_table("witness", SPEC)
    changer.append("witness", None, numbered([0]))
    changer.optimize("witness")
    (witness,) = changer.column("SELECT path FROM system.files WHERE table_name = 'witness'")
    changer.purge_table("witness")
    wait_until(lambda: witness not in cluster.bucket.objects("ros/"), "later garbage to be collected")

    # A new server has nothing cached, so it must read from the bucket.
    newcomer = Client(cluster.add_server().url)
    for offset in (30, 70, 0):
        assert fetch(newcomer, read, 0, offset).to_pylist() == rows[offset:]
    assert_holds(newcomer, range(90, 101))

    changer.close_read("t", read["id"])
    error = refusal(lambda: fetch(newcomer, read, 0))
    assert (error.status, error.code) == (410, "read_expired")
    wait_until(lambda: old_file not in cluster.bucket.objects("ros/"), "what the read kept to be collected")

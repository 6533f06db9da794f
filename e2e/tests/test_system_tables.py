"""The system tables of any one server show the activity of all servers."""

from concurrent.futures import ThreadPoolExecutor

from harness.client import Client, refusal
from harness.cluster import PATIENT, STILL, Cluster
from harness.numbered import SPEC, numbered
from harness.proxy import Hold, is_file_get
from harness.waiting import wait_until

FINISHES, FAILS, STALLS = "SELECT 1", "SELECT nothing FROM t", "SELECT v FROM t ORDER BY k"


def test_queries_of_all_servers_are_listed_on_each(cluster: Cluster, background: ThreadPoolExecutor) -> None:
    cluster.flags |= STILL | PATIENT
    scan = Hold(is_file_get)
    first, second, third = (Client(cluster.add_server(fault).url) for fault in (None, None, scan))
    first.put_table("t", SPEC)
    first.append("t", None, numbered(range(2)))
    first.optimize("t")

    def wait_for_listing(client: Client, expected: set[tuple[str, str | None, str]]) -> None:
        """Polls `system.queries` until it lists `expected`, since a slow server may first be listed as unreachable."""
        sql = "SELECT node, sql, state FROM system.queries WHERE sql IS NULL OR sql NOT LIKE '%system.queries%'"
        wait_until(lambda: set(client.query(sql)) == expected, f"{client.url} to list {expected}")

    first.query(FINISHES)
    assert refusal(lambda: second.query(FAILS)).code == "invalid_query"
    stalled = background.submit(third.column, STALLS)
    scan.wait_for_request()
    finished, failed = (first.url, FINISHES, "finished"), (second.url, FAILS, "failed")
    for client in (first, second, third):
        wait_for_listing(client, {finished, failed, (third.url, STALLS, "running")})

    scan.release()
    assert stalled.result() == ["row 0", "row 1"]
    cluster.server_at(second.url).kill()
    wait_for_listing(first, {finished, (second.url, None, "unreachable"), (third.url, STALLS, "finished")})

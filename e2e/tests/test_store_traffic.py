"""What a cluster asks of its store, and how it spreads and bounds its load."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from harness.client import Client, RetryingClient, refusal
from harness.cluster import Cluster
from harness.exchange import Reply, Request
from harness.proxy import Forward, Hold, is_log_put
from harness.waiting import wait_until
from harness.workload import Workload
from harness.writers import SPEC, TABLE, CommittedWriter, rows

BUSY_STREAMS = 200
APPENDS_PER_STREAM = 5
QUIET_HEARTBEATS = 10


def slow_store(request: Request, forward: Forward) -> Reply:
    """Delays each request about as long as S3 would, so that concurrent PUTs really overlap."""
    time.sleep(0.1)
    return forward(request)


def test_busy_streams_share_one_log_put_per_server(cluster: Cluster, background: ThreadPoolExecutor) -> None:
    cluster.flags["--idle-after"] = "1h"
    proxies = [cluster.proxies[cluster.add_server(slow_store)] for _ in range(3)]
    cluster.start(servers=0)
    Client(cluster.urls()[0]).put_table(TABLE, SPEC)
    writers = [CommittedWriter(f"s{number}", RetryingClient(cluster.urls)) for number in range(BUSY_STREAMS)]

    def write(writer: CommittedWriter) -> None:
        for _ in range(APPENDS_PER_STREAM):
            writer.step()

    list(background.map(write, writers))

    assert cluster.metric("eddyline_takeovers_total") == 0, "a busy server was taken for dead"
    assert [proxy.most_log_puts_in_flight for proxy in proxies] == [1, 1, 1]
    assert sum(proxy.log_puts for proxy in proxies) < BUSY_STREAMS * APPENDS_PER_STREAM
    counts = Client(cluster.urls()[0]).query(f"SELECT writer, count(*) FROM {TABLE} GROUP BY writer")
    assert dict(counts) == {writer.name: writer.must_see for writer in writers}


def test_idle_table_causes_no_store_requests(cluster: Cluster) -> None:
    cluster.start(proxied=True)
    with Workload(cluster.urls) as workload:
        workload.wait_for_progress()
    # Merge now. Otherwise a merge would start once the table counts as idle, and would make store requests.
    Client(cluster.urls()[0]).optimize(TABLE)
    cluster.wait_until_settled()
    # A checkpoint of the journal makes store requests too, some time after the catalog changes.
    wait_until(lambda: cluster.catalog.number("SELECT head - checkpointed FROM journal") == 0, "a checkpoint")

    assert all(cluster.proxies[node].requests for node in cluster.nodes)
    for proxy in cluster.proxies.values():
        proxy.requests.clear()
    counted = cluster.metric("eddyline_store_requests_total")
    for _ in range(QUIET_HEARTBEATS):
        cluster.wait_for_heartbeats()

    assert [request for proxy in cluster.proxies.values() for request in proxy.requests] == []
    assert cluster.metric("eddyline_store_requests_total") == counted > 0


def test_small_appends_are_read_from_their_writer_and_not_from_the_store(cluster: Cluster) -> None:
    cluster.flags |= {"--idle-after": "1h", "--fragment-age": "1h"}
    cluster.start(servers=2, workers=0)
    writer, reader = map(Client, cluster.urls())
    writer.put_table(TABLE, SPEC)
    for seq in range(30):
        writer.append(TABLE, None, rows("w", seq, 1))
    cluster.wait_for_heartbeats()

    for client in (writer, reader):
        reply = client.call("POST", "/v1/query", {"sql": f"SELECT seq FROM {TABLE} ORDER BY seq"})
        assert (len(reply["rows"]), reply["stats"]["storeRequests"]) == (30, 0)


def test_new_servers_get_their_share_of_busy_streams(cluster: Cluster) -> None:
    cluster.start(servers=1, workers=1)
    client = Client(cluster.urls()[0])

    def shares() -> list[int]:
        owners = Counter(stream["server"] for stream in client.streams(TABLE))
        return [owners[url] for url in cluster.urls()]

    with Workload(cluster.urls, {f"s{number}": CommittedWriter for number in range(12)}) as workload:
        workload.wait_for_progress()
        assert shares() == [12]
        cluster.start(servers=2, workers=0)
        workload.wait_until(lambda: min(shares()) >= 2, "each server to own some streams")
        workload.wait_for_progress()


def test_stalled_store_leads_to_429_and_refused_rows_leave_no_trace(
    cluster: Cluster, background: ThreadPoolExecutor
) -> None:
    cluster.flags |= {"--append-memory": "1Mi", "--max-body-bytes": "256Ki"}
    hold = Hold(is_log_put)
    client = Client(cluster.add_server(hold).url)
    client.put_table(TABLE, SPEC)

    # The appends total four times `--append-memory`, and none can finish while the log PUTs are held.
    batches = [[row | {"payload": "x" * 100_000} for row in rows("w", seq, 1)] for seq in range(40)]
    appends = [background.submit(client.append, TABLE, None, batch) for batch in batches]
    hold.wait_for_request()
    first_refused = wait_until(lambda: next((append for append in appends if append.done()), None), "a refusal")
    assert "retry-after" in refusal(first_refused.result).headers
    hold.release()

    assert {refusal(append.result).code for append in appends if append.exception()} == {"overloaded"}
    acknowledged = [seq for seq, append in enumerate(appends) if not append.exception()]
    assert client.column(f"SELECT seq FROM {TABLE} ORDER BY seq") == acknowledged != []

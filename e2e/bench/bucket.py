"""Measures a node on PostgreSQL and MinIO: a top-3 query's round trips, and append latency with many writers."""

import json
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from statistics import median

from bench import scratch, tables
from bench.answers import BenchmarkError
from bench.appends import NDJSON, batches, connections, ndjson_bodies, write_all
from bench.eddyline import Client
from bench.measured import Measured, check_rows, check_top_reviews, measure, milliseconds, percentile, top_reviews
from bench.report import megabytes, progress, table
from bench.round_trips import LATENCY_SECONDS, Latency, Read, longest_chain
from bench.section import Section, Setup, Target
from harness.client import Client as Api
from harness.cluster import PATIENT, Cluster
from harness.exchange import Request
from harness.minio import Minio
from harness.postgres import Postgres
from harness.services import program

SHARE_OF_REVIEWS = 0.2
LIMIT = 3
RUNS = 5
MAX_ROUND_TRIPS = 4
MAX_ROUND_TRIPS_AFTER_RESTART = 3

# A server with this flag keeps no pages. Two runs are too few for a sparse read to enter the column cache.
NO_DISK_CACHE = {"--disk-cache-bytes": "0"}

WRITERS = 64
APPENDS_PER_WRITER = 100
WARM_UP_APPENDS = 2
ROWS_PER_APPEND = 10
MAX_P99_RATIO = 3


@dataclass(frozen=True)
class Run:
    query: Measured
    reads: list[Read]


def run(setup: Setup) -> Section:
    try:
        program("minio")
    except FileNotFoundError as error:
        raise BenchmarkError(str(error)) from error
    with scratch.directory(setup, "bucket") as directory, Postgres() as postgres, Minio() as minio:
        with Cluster(setup.binary, directory / "reads", postgres.create_database(), minio.create_bucket()) as cluster:
            reads, reads_targets = _top_n(setup, cluster)
        with Cluster(setup.binary, directory / "appends", postgres.create_database(), minio.create_bucket()) as cluster:
            appends, appends_target = _appends(setup, cluster)
    return Section("On a bucket", f"{reads}\n\n{appends}", [*reads_targets, appends_target])


def _top_n(setup: Setup, cluster: Cluster) -> tuple[str, list[Target]]:
    progress("Loading reviews into MinIO")
    rows = _load(setup, cluster)
    progress(f"Timing the top {LIMIT} behind the proxy")
    latency = Latency(LATENCY_SECONDS)
    restarted, cached, without_pages = [], [], []
    for _ in range(RUNS):
        with _new_server(cluster, latency, {}) as client:
            restarted.append(_observe(client, latency))
            cached.append(_observe(client, latency))
            check_top_reviews(client, [restarted[-1].query, cached[-1].query], LIMIT)
        with _new_server(cluster, latency, NO_DISK_CACHE) as client:
            _observe(client, latency)
            without_pages.append(_observe(client, latency))
            check_top_reviews(client, [without_pages[-1].query], LIMIT)

    states = {
        "Nothing: first query after a restart": restarted,
        "Metadata": without_pages,
        "Metadata and pages": cached,
    }
    header = ["Cached", "Time", "Round trips in sequence", "Requests", "Fetched"]
    cells = (_row(state, runs) for state, runs in states.items())
    markdown = (
        f"`{top_reviews(LIMIT)}`\n\n{table(header, cells, '--:')}\n\n"
        f"{rows:,} rows in MinIO, behind a proxy that adds {LATENCY_SECONDS * 1_000:g} ms to each request. "
        f"Times are medians of {RUNS} runs, and the other figures the most of any run, as the proxy saw them. "
        "To cache only metadata, the server has no disk cache."
    )
    targets = [
        _chain_target("After a restart", restarted, MAX_ROUND_TRIPS_AFTER_RESTART),
        _chain_target("With metadata cached", without_pages, MAX_ROUND_TRIPS),
    ]
    return markdown, targets


def _chain_target(state: str, runs: Sequence[Run], most: int) -> Target:
    claim = f"{state}, the top {LIMIT} on a bucket makes at most {most} round trips in sequence"
    chain = max(longest_chain(each.reads) for each in runs)
    return Target(claim, str(chain), chain <= most)


@contextmanager
def _new_server(cluster: Cluster, latency: Latency, flags: dict[str, str]) -> Iterator[Client]:
    cluster.flags = flags
    server = cluster.add_server(latency)
    with closing(Client(server.url)) as client:
        yield client
    server.terminate()


def _load(setup: Setup, cluster: Cluster) -> int:
    """Loads `reviews`, and returns its number of rows.

    On return, the server has stopped and no background work is left to do.
    """
    cluster.flags = {"--garbage-grace": "1s", **PATIENT}
    server = cluster.add_server()
    rows = scratch.load(setup.binary, server, tables.table(setup.shrunk(SHARE_OF_REVIEWS), "reviews")).rows
    cluster.wait_until_settled()
    server.terminate()
    return rows


def _observe(client: Client, latency: Latency) -> Run:
    latency.take()
    query = measure(client, top_reviews(LIMIT))
    reads = latency.take()
    if len(reads) != query.store_requests:
        raise BenchmarkError(f"the proxy saw {len(reads)} reads, but storeRequests is {query.store_requests}")
    return Run(query, reads)


def _row(state: str, runs: Sequence[Run]) -> list[str]:
    return [
        state,
        milliseconds(median(each.query.seconds for each in runs)),
        str(max(longest_chain(each.reads) for each in runs)),
        str(max(len(each.reads) for each in runs)),
        megabytes(max(sum(read.size for read in each.reads) for each in runs)),
    ]


def _appends(setup: Setup, cluster: Cluster) -> tuple[str, Target]:
    progress(f"Timing appends and bare PUTs from {WRITERS} writers")
    count = WRITERS * (WARM_UP_APPENDS + setup.scaled(APPENDS_PER_WRITER, least=2))
    parts = list(batches(tables.reviews_file(setup), ROWS_PER_APPEND, count))
    bodies = ndjson_bodies(parts)
    # The bare PUTs are timed before any node starts, so that conversion cannot slow them down.
    puts = _bare_puts(cluster.bucket.minio, bodies, WRITERS)
    lone_puts = _bare_puts(cluster.bucket.minio, bodies[: len(bodies) // 4], 1)

    cluster.flags = {}
    cluster.start(servers=1, workers=1)
    api = Api(cluster.servers[0].url)
    api.put_table("reviews", tables.REVIEWS_SPEC)
    for writer in range(WRITERS):
        api.put_stream("reviews", f"writer-{writer}")
    requests = [
        Request("POST", f"/v1/tables/reviews/streams/writer-{number % WRITERS}/rows", {"content-type": NDJSON}, body)
        for number, body in enumerate(bodies)
    ]
    appends = _latencies(api.url, requests, WRITERS)
    check_rows("reviews", api.count("reviews"), sum(part.num_rows for part in parts))

    rows = (
        [name, f"{len(seconds):,}", *(milliseconds(percentile(seconds, percent)) for percent in (50, 99, 100))]
        for name, seconds in (("Append", appends), ("Bare PUT", puts), ("Bare PUT, one writer", lone_puts))
    )
    markdown = (
        f"{table([f'{WRITERS} writers', 'Requests', 'Median', 'p99', 'Slowest'], rows, '--:')}\n\n"
        f"Both send the same bodies, of {ROWS_PER_APPEND} reviews and about {median(map(len, bodies)):,.0f} bytes, "
        "from threads with a kept-alive connection and one request in flight each. Each appender has its own stream. "
        "The bare PUTs are unsigned, and no latency is added."
    )
    ratio = percentile(appends, 99) / percentile(puts, 99)
    claim = f"With {WRITERS} writers, the p99 of an append on MinIO is within {MAX_P99_RATIO}x that of a bare PUT"
    return markdown, Target(claim, f"{ratio:.2f}x", ratio <= MAX_P99_RATIO)


def _bare_puts(minio: Minio, bodies: Sequence[bytes], writers: int) -> list[float]:
    """PUTs the bodies straight into MinIO, and returns the latencies.

    The bucket accepts unsigned requests, so that the client does no more work for a PUT than for an append.
    """
    bucket = minio.create_bucket().name
    grant = {"Effect": "Allow", "Principal": "*", "Action": "s3:PutObject", "Resource": f"arn:aws:s3:::{bucket}/*"}
    policy = json.dumps({"Version": "2012-10-17", "Statement": [grant]})
    minio.call(Request("PUT", f"/{bucket}?policy", body=policy.encode()))
    requests = [Request("PUT", f"/{bucket}/{name}", body=body) for name, body in enumerate(bodies)]
    return _latencies(minio.url, requests, writers)


def _latencies(url: str, requests: Sequence[Request], writers: int) -> list[float]:
    with connections(url, writers) as senders:
        return write_all(senders, requests)[writers * WARM_UP_APPENDS :]

"""The requests to a distant bucket that one server needs to query what another has just taken in small appends."""

from contextlib import closing

import pyarrow as pa

from bench import report, reviews, scratch, tables
from bench.answers import BenchmarkError, disagreement
from bench.appends import ARROW, arrow_body, send
from bench.eddyline import Client
from bench.measured import Measured, measure, milliseconds, top_reviews
from bench.round_trips import LATENCY_SECONDS, Latency
from bench.section import Section, Setup, Target
from bench.suite import REVIEW
from harness.client import Client as Api
from harness.cluster import Cluster
from harness.minio import Minio
from harness.postgres import Postgres

# Before each query. They take less time than a fragment stays open.
APPENDS = (30, 100)
ROWS_PER_APPEND = 10
LIMIT = 3
MOST_REQUESTS = 5


def run(setup: Setup) -> Section:
    # Scale does not shrink the appends, since their number is what makes the requests.
    (source,) = reviews.row_groups(sum(APPENDS) * ROWS_PER_APPEND)
    parts = source.to_batches(ROWS_PER_APPEND)
    rows, requests, sent = [], [], 0
    with (
        scratch.directory(setup, "bucket-fresh") as directory,
        Postgres() as postgres,
        Minio() as minio,
        Cluster(setup.binary, directory, postgres.create_database(), minio.create_bucket()) as cluster,
    ):
        cluster.flags = {}
        writer, reader = (cluster.add_server(Latency(LATENCY_SECONDS)) for _ in range(2))
        api = Api(writer.url)
        api.put_table("reviews", tables.REVIEWS_SPEC)
        with closing(Client(reader.url)) as client:
            for appends in APPENDS:
                for part in parts[sent : sent + appends]:
                    send(api, "reviews", ARROW, arrow_body(part))
                sent += appends
                before = _reads(cluster)
                query = measure(client, top_reviews(LIMIT))
                requests.append(_reads(cluster) - before)
                _check(query, parts[:sent])
                rows.append([str(appends), milliseconds(query.seconds), str(requests[-1])])

    markdown = (
        f"`{top_reviews(LIMIT)}`\n\n{report.table(['New appends', 'Time', 'Requests'], rows, '--:')}\n\n"
        f"One server takes appends of {ROWS_PER_APPEND} rows, one after another, and then another server runs the "
        f"query once. Proxies add {LATENCY_SECONDS * 1_000:g} ms to each request, and count the reads of both servers."
    )
    claim = f"Over another server's fresh appends, the top {LIMIT} makes at most {MOST_REQUESTS} requests to the bucket"
    target = Target(claim, " and ".join(map(str, requests)), max(requests) <= MOST_REQUESTS)
    return Section("Fresh appends on a bucket", markdown, [target])


def _reads(cluster: Cluster) -> int:
    """Listings included."""
    return sum(line.startswith(("GET", "HEAD")) for proxy in cluster.proxies.values() for line in proxy.requests)


def _check(query: Measured, sent: list[pa.RecordBatch]) -> None:
    candidates = [tuple(row.values()) for row in pa.Table.from_batches(sent).select(REVIEW.split(", ")).to_pylist()]
    if difference := disagreement(query.rows, sorted(candidates, reverse=True)[:LIMIT], candidates):
        raise BenchmarkError(f"the top {LIMIT} over fresh appends is wrong: {difference}")

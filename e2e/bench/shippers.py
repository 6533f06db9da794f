"""The same log records by OTLP, by the bulk API and as NDJSON, into the table that a shipper's first write creates."""

import json
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from typing import Any

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue

from bench import report, scratch
from bench.measured import check_rows
from bench.section import Section, Setup, Target
from harness.client import Client
from harness.exchange import Request
from harness.node import Node

ROWS, BATCH_ROWS, BATCHES, WRITERS, RUNS = 500_000, 1_000, 50, 4, 3
LEAST_SHARE = 2 / 3
RESOURCE = {"service.name": "cart", "host.name": "cart-7d9c5b-x2k4p", "k8s.namespace.name": "shop"}
WORDS = ["request", "served", "cache", "miss", "upstream", "timeout", "retry", "order", "placed", "user", "from"]

Record = dict[str, Any]


def batch(seed: int) -> list[Record]:
    draw = random.Random(seed)
    return [
        {
            "ts": datetime.fromtimestamp(1_800_000_000 + seed + row / BATCH_ROWS, UTC).isoformat(),
            "level": "INFO",
            "service": RESOURCE["service.name"],
            "message": " ".join([*draw.choices(WORDS, k=10), str(draw.randrange(10**6))]),
            "trace_id": draw.randbytes(16).hex(),
            "span_id": draw.randbytes(8).hex(),
            "attributes": {"http.route": f"/{draw.choice(WORDS)}", "status": 200, "user.id": draw.randrange(10**5)},
            "resource": RESOURCE,
        }
        for row in range(BATCH_ROWS)
    ]


def as_otlp(records: list[Record]) -> Request:
    def pairs(values: Record) -> list[KeyValue]:
        return [
            KeyValue(key=key, value=AnyValue(string_value=it) if isinstance(it, str) else AnyValue(int_value=it))
            for key, it in values.items()
        ]

    request = ExportLogsServiceRequest()
    logs = request.resource_logs.add()
    logs.resource.attributes.extend(pairs(RESOURCE))
    scope = logs.scope_logs.add()
    for record in records:
        scope.log_records.add(
            time_unix_nano=round(datetime.fromisoformat(record["ts"]).timestamp() * 1e6) * 1_000,
            severity_text=record["level"],
            body=AnyValue(string_value=record["message"]),
            trace_id=bytes.fromhex(record["trace_id"]),
            span_id=bytes.fromhex(record["span_id"]),
            attributes=pairs(record["attributes"]),
        )
    return Request("POST", "/v1/otlp/v1/logs", {"content-type": "application/x-protobuf"}, request.SerializeToString())


def as_lines(target: str, before: str) -> Callable[[list[Record]], Request]:
    def encode(records: list[Record]) -> Request:
        body = "".join(f"{before}{json.dumps(record, separators=(',', ':'))}\n" for record in records)
        return Request("POST", target, {"content-type": "application/x-ndjson"}, body.encode())

    return encode


ENCODINGS: dict[str, Callable[[list[Record]], Request]] = {
    "NDJSON": as_lines("/v1/tables/otel_logs/rows", ""),
    "OTLP, protobuf": as_otlp,
    "Bulk API": as_lines("/v1/elastic/otel_logs/_bulk", '{"index":{}}\n'),
}


def rows_per_second(setup: Setup, requests: list[Request]) -> float:
    count = setup.scaled(ROWS // BATCH_ROWS)
    with scratch.directory(setup, "shippers") as directory, Node(setup.binary, directory) as node:
        client = Client(node.url)
        client.send(as_otlp([]))
        start = time.perf_counter()
        with ThreadPoolExecutor(WRITERS) as pool:
            list(pool.map(lambda number: client.send(requests[number % BATCHES]).status, range(count)))
        seconds = time.perf_counter() - start
        check_rows("otel_logs", client.count("otel_logs"), count * BATCH_ROWS)
    return count * BATCH_ROWS / seconds


def run(setup: Setup) -> Section:
    batches = [batch(seed) for seed in range(BATCHES)]
    requests = {name: [encode(records) for records in batches] for name, encode in ENCODINGS.items()}
    runs = [{name: rows_per_second(setup, each) for name, each in requests.items()} for _ in range(RUNS)]
    rates = {name: statistics.median(rates[name] for rates in runs) for name in requests}
    rows = [[name, f"{rate:,.0f}", f"{rate / rates['NDJSON']:.2f}"] for name, rate in rates.items()]
    share = rates["OTLP, protobuf"] / rates["NDJSON"]
    target = Target("OTLP reaches two thirds of NDJSON's rate", f"{share:.2f}", share >= LEAST_SHARE)
    return Section("Shippers", report.table(["Protocol", "Rows/s", "Against NDJSON"], rows, "--:"), [target])

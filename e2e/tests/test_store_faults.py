"""A store that lies, or whose replies get lost."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from harness.client import Client
from harness.cluster import Cluster
from harness.exchange import Reply, Request
from harness.node import StartError
from harness.proxy import Fault, Forward, is_file_put, is_log_put, s3_error
from harness.workload import Workload


def test_store_that_ignores_if_none_match_is_refused(cluster: Cluster) -> None:
    ignored = []

    def overwrite(request: Request, forward: Forward) -> Reply:
        headers = dict(request.headers)
        if headers.pop("if-none-match", None):
            ignored.append(request)
        return forward(replace(request, headers=headers))

    with pytest.raises(StartError, match="If-None-Match"):
        cluster.add_server(overwrite)
    assert ignored


def lose_the_reply(request: Request, forward: Forward) -> None:
    forward(request)


def store_but_report_failure(request: Request, forward: Forward) -> Reply:
    forward(request)
    return s3_error(500, "InternalError")


def report_a_conflict_but_store_nothing(_request: Request, _forward: Forward) -> Reply:
    """Replies as S3 does while another conditional PUT of the same object is under way. That PUT may still fail."""
    return s3_error(409, "ConditionalRequestConflict")


@pytest.mark.parametrize("fault", [lose_the_reply, store_but_report_failure, report_a_conflict_but_store_nothing])
def test_uncertain_puts_lose_and_double_nothing(cluster: Cluster, fault: Fault) -> None:
    injected: Counter[str] = Counter()
    dice = random.Random(1)

    def sometimes(request: Request, forward: Forward) -> Reply | None:
        kind = "log" if is_log_put(request) else "file" if is_file_put(request) else None
        if kind is None or dice.random() > 0.25:
            return forward(request)
        injected[kind] += 1
        return fault(request, forward)

    for _ in range(2):
        cluster.add_server(sometimes)
    cluster.add_worker(sometimes)
    with Workload(cluster.urls) as workload:
        workload.wait_until(lambda: injected["log"] >= 25 and injected["file"] >= 2, "enough faults")
        workload.wait_for_progress()

    cluster.wait_until_settled()
    workload.check(Client(cluster.urls()[0]))

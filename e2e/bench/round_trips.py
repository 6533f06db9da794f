"""Simulates a distant bucket by delaying each request, and records the delayed reads."""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass

from harness.exchange import Reply, Request
from harness.proxy import Forward

LATENCY_SECONDS = 0.02


@dataclass(frozen=True)
class Read:
    target: str
    byte_range: str
    size: int
    # The proxy had the whole request at `start`, and began its reply after `end`.
    start: float
    end: float


class Latency:
    """A fault for `Proxy` that delays every request, and records the reads of tables' objects."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._reads: list[Read] = []

    def __call__(self, request: Request, forward: Forward) -> Reply:
        start = time.perf_counter()
        time.sleep(self._seconds)
        reply = forward(request)
        if request.method in ("GET", "HEAD") and ("/ros/" in request.target or "/wos/" in request.target):
            byte_range = request.headers.get("range", "")
            self._reads.append(Read(request.target, byte_range, len(reply.body), start, time.perf_counter()))
        return reply

    def take(self) -> list[Read]:
        """The reads since the last call."""
        reads, self._reads = self._reads, []
        return reads


def longest_chain(reads: Iterable[Read]) -> int:
    """Returns the length of the longest sequence of reads in which each began after the previous one ended.

    This is an upper bound on the number of round trips that had to wait for each other.
    """
    length, free_at = 0, -math.inf
    for read in sorted(reads, key=lambda read: read.end):
        if read.start >= free_at:
            length, free_at = length + 1, read.end
    return length

"""A steady load of queries."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from harness.client import Api, ApiError
from harness.exchange import NO_REPLY

MAX_QUERIES = 100_000


@contextmanager
def querying(api: Api, sql: Callable[[int], str], clients: int = 1) -> Iterator[Counter[str]]:
    """Each client sends `sql(0)`, `sql(1)` and so on. Yields the running counts of "ok" and of each error's code."""
    outcomes: Counter[str] = Counter()
    stop = threading.Event()

    def send() -> None:
        for number in range(MAX_QUERIES):
            try:
                api.query(sql(number))
                outcomes["ok"] += 1
            except ApiError as error:
                outcomes[error.code] += 1
            except NO_REPLY:
                outcomes["no reply"] += 1
            if stop.wait(0.02):
                return

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(send) for _ in range(clients)]
        try:
            yield outcomes
        finally:
            stop.set()
        for client in running:
            client.result()

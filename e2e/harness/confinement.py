"""A cap on the memory of a node, and what Linux tells of its memory and its threads."""

import re
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from harness.node import Node

WORKER_THREADS = 2
# The memory cap counts all mapped memory, even if it is unused. These variables keep the unused part small, and make a
# node map the same amount on every machine.
ENVIRONMENT = {"TOKIO_WORKER_THREADS": str(WORKER_THREADS), "MIMALLOC_ARENA_EAGER_COMMIT": "0"}


@contextmanager
def capped_node(binary: Path, directory: Path, headroom_bytes: int, *flags: str) -> Iterator[Node]:
    """Yields a node that aborts if its memory grows by more than `headroom_bytes` after its start."""
    with Node(binary, directory, *flags, env=ENVIRONMENT) as node:
        mapped = re.search(r"VmData:\s*(\d+) kB", Path(f"/proc/{node.pid}/status").read_text())
        assert mapped is not None
        cap = int(mapped[1]) * 1024 + headroom_bytes
        resource.prlimit(node.pid, resource.RLIMIT_DATA, (cap, cap))
        resource.prlimit(node.pid, resource.RLIMIT_CORE, (0, 0))
        yield node


def busy_query_threads(node: Node) -> int:
    """Counts the node's busy query threads. One that waits for a core counts too, so machine load has no effect."""
    busy = 0
    for thread in Path(f"/proc/{node.pid}/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):
            busy += " (query) R " in (thread / "stat").read_text()
    return busy

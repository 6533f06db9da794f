"""A cap on the memory of a node, and what Linux tells of its memory and its threads."""

import re
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from harness.node import Node

WORKER_THREADS = 2
# The cap counts what is mapped, so the node must map alike on every machine, and little that it does not use.
ENVIRONMENT = {"TOKIO_WORKER_THREADS": str(WORKER_THREADS), "MIMALLOC_ARENA_EAGER_COMMIT": "0"}


@contextmanager
def capped_node(binary: Path, directory: Path, headroom_bytes: int, *flags: str) -> Iterator[Node]:
    """An allocation aborts this node once it has grown by `headroom_bytes` since its start."""
    with Node(binary, directory, *flags, env=ENVIRONMENT) as node:
        mapped = re.search(r"VmData:\s*(\d+) kB", Path(f"/proc/{node.pid}/status").read_text())
        assert mapped is not None
        cap = int(mapped[1]) * 1024 + headroom_bytes
        resource.prlimit(node.pid, resource.RLIMIT_DATA, (cap, cap))
        resource.prlimit(node.pid, resource.RLIMIT_CORE, (0, 0))
        yield node


def busy_query_threads(node: Node) -> int:
    """Those that run or wait for a core, so the count does not depend on the machine's load."""
    busy = 0
    for thread in Path(f"/proc/{node.pid}/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):
            busy += " (query) R " in (thread / "stat").read_text()
    return busy

"""A real memory cgroup, in which the kernel kills a node that outgrows it. It needs root."""

import shlex
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from harness.node import Node

MOUNT = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Cgroup:
    path: Path

    def _figures(self, name: str) -> dict[str, int]:
        return {key: int(value) for key, value in map(str.split, (self.path / name).read_text().splitlines())}

    def resident_bytes(self) -> int:
        """Returns the cgroup's resident memory, not counting the page cache, which the kernel can take back."""
        figures = self._figures("memory.stat")
        return figures.get("anon", figures.get("rss", 0))

    def kills(self) -> int:
        return self._figures("memory.events" if _is_version_2() else "memory.oom_control")["oom_kill"]


def _is_version_2() -> bool:
    return not (MOUNT / "memory").is_dir()


def _parent() -> Path:
    """Returns the cgroup under which to create a new one.

    With cgroup v1, it is this process's own cgroup. With v2, it is the root, because no other cgroup may both hold
    processes and give controllers to its children.
    """
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if "memory" in controllers.split(",") and (own := MOUNT / "memory" / name.lstrip("/")).is_dir():
            return own
    return MOUNT if _is_version_2() else MOUNT / "memory"


@contextmanager
def confined_node(binary: Path, directory: Path, limit_bytes: int, *flags: str) -> Iterator[tuple[Node, Cgroup]]:
    """Starts a node in a new cgroup with this memory limit, and yields both.

    The node is in the cgroup from its start, so it detects the limit as it would in a container.
    """
    group = _parent() / f"eddyline-{uuid.uuid4().hex}"
    group.mkdir()
    try:
        (group / ("memory.max" if _is_version_2() else "memory.limit_in_bytes")).write_text(str(limit_bytes))
        # Keep the node from swapping, if possible. A kernel without swap accounting lacks the file for that.
        with suppress(PermissionError):
            (group / ("memory.swap.max" if _is_version_2() else "memory.swappiness")).write_text("0")
        directory.mkdir(parents=True, exist_ok=True)
        launcher, members = directory / "launcher", shlex.quote(str(group / "cgroup.procs"))
        launcher.write_text(f'#!/bin/sh\necho $$ >{members} && exec {shlex.quote(str(binary))} "$@"\n')
        launcher.chmod(0o755)
        with Node(launcher, directory, *flags) as node:
            yield node, Cgroup(group)
    finally:
        group.rmdir()

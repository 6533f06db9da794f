"""A slow disk with nothing cached: a cgroup v1 `blkio` throttle, and eviction from the page cache."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from bench.answers import BenchmarkError

BLKIO = Path("/sys/fs/cgroup/blkio")


@dataclass(frozen=True)
class Throttle:
    group: Path
    device: str

    def admit(self, pid: int) -> None:
        """Moves the process into the group, with all its threads."""
        (self.group / "cgroup.procs").write_text(str(pid))

    def read_bytes(self) -> int:
        """What the group's processes have read from the disk itself, with the kernel's read-ahead."""
        return self._reads("io_service_bytes")

    def read_operations(self) -> int:
        return self._reads("io_serviced")

    def _reads(self, counter: str) -> int:
        lines = (line.split() for line in (self.group / f"blkio.throttle.{counter}").read_text().splitlines())
        return sum(int(words[2]) for words in lines if words[:2] == [self.device, "Read"])


@contextmanager
def throttled(path: Path, bytes_per_second: int, operations_per_second: int) -> Iterator[Throttle]:
    """Yields a new cgroup that limits reads from the disk that holds `path`.

    Processes in the cgroup must end before the `with` block does.
    """
    device = _whole_disk(path)
    group = _own_group() / f"eddyline-bench-{os.getpid()}"
    try:
        group.mkdir()
    except OSError as error:
        raise BenchmarkError(f"throttling the disk takes root and a writable {BLKIO}: {error}") from error
    try:
        try:
            (group / "blkio.throttle.read_bps_device").write_text(f"{device} {bytes_per_second}")
            (group / "blkio.throttle.read_iops_device").write_text(f"{device} {operations_per_second}")
        except OSError as error:
            raise BenchmarkError(f"the kernel does not throttle device {device}, which has {path}: {error}") from error
        yield Throttle(group, device)
    finally:
        group.rmdir()


def evict(files: Iterable[Path]) -> None:
    """Drops these files, and no others, from the page cache."""
    for path in files:
        with path.open("rb") as file:
            # Sync first, because the kernel does not drop dirty pages.
            os.fdatasync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _own_group() -> Path:
    """Returns this process's `blkio` cgroup. In a container, that cgroup may be mounted as the root."""
    if not (BLKIO / "cgroup.procs").exists():
        raise BenchmarkError(f"throttling the disk takes the blkio controller of cgroup v1, which is not at {BLKIO}")
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if "blkio" in controllers.split(",") and (group := BLKIO / name.lstrip("/")).is_dir():
            return group
    return BLKIO


def _whole_disk(path: Path) -> str:
    """Returns `major:minor` of the whole disk that holds `path`, because a throttle cannot name a partition."""
    number = path.stat().st_dev
    device = Path(f"/sys/dev/block/{os.major(number)}:{os.minor(number)}").resolve()
    if not device.exists():
        raise BenchmarkError(f"{path} is not directly on a block device, so its reads cannot be throttled")
    return ((device.parent if (device / "partition").exists() else device) / "dev").read_text().strip()

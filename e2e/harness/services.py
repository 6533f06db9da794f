"""What PostgreSQL and MinIO have in common: a process that keeps its port and its data across restarts."""

import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from harness.waiting import wait_until

# These ports are below the kernel's ephemeral range, so no outgoing connection takes one while its service is down.
FIXED_PORTS = range(20_000, 30_000)
SCRATCH_BYTES = 4 << 30


def program(name: str) -> str:
    """The path of one of the programs that `e2e/run` installs."""
    path = shutil.which(name, path=os.environ.get("EDDYLINE_E2E_SERVICES", ""))
    if path is None:
        raise FileNotFoundError(f"{name} is not in $EDDYLINE_E2E_SERVICES; e2e/run installs it and sets that")
    return path


def free_port() -> int:
    for port in random.sample(FIXED_PORTS, 100):
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
            return port
    raise OSError(f"no free port in {FIXED_PORTS}")


def scratch_directory() -> Path:
    """Creates a temporary directory, in memory if there is room.

    On a busy disk, MinIO's syncs stall, and deleting its many files takes a minute.
    """
    memory = Path("/dev/shm")
    has_room = memory.is_dir() and shutil.disk_usage(memory).free > SCRATCH_BYTES
    return Path(tempfile.mkdtemp(prefix="eddyline-e2e-", dir=memory if has_room else None))


class Service(ABC):
    """A server process. A `with` block starts it with no data, and afterwards stops it and deletes its data."""

    stop_signal = signal.SIGKILL

    def __init__(self) -> None:
        self.port = free_port()
        self._directory = scratch_directory()
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()
        shutil.rmtree(self._directory)

    @contextmanager
    def down(self) -> Iterator[None]:
        """Stops the service without warning, and starts it again when the `with` block ends."""
        self._stop()
        try:
            yield
        finally:
            self._start()

    @abstractmethod
    def _spawn(self, log: int) -> subprocess.Popen[bytes]: ...

    @abstractmethod
    def _answers(self) -> bool: ...

    def _start(self) -> None:
        log_path = self._directory / "log"
        with log_path.open("ab") as log:
            process = self._process = self._spawn(log.fileno())

        def is_ready() -> bool:
            assert process.poll() is None, f"{type(self).__name__} exited:\n{log_path.read_text()}"
            return self._answers()

        wait_until(is_ready, f"{type(self).__name__} to answer")

    def _stop(self) -> None:
        if self._process is not None:
            self._process.send_signal(self.stop_signal)
            self._process.wait(60)

"""A small file system that a test can fill up. It needs `unshare`, `nsenter` and user namespaces, but not root."""

import errno
import shlex
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness.environment import child_environment

DISK_BYTES = 16 << 20


@dataclass(frozen=True)
class Disk:
    # The mount point. Only a program that was started through `launcher` sees the disk there.
    path: Path
    # The process that keeps the mount's namespace alive.
    holder: int

    def launcher(self, binary: Path) -> Path:
        """Returns a script that executes `binary` in the mount namespace of this disk."""
        command = ["nsenter", f"--target={self.holder}", "--user", "--mount", "--preserve-credentials", str(binary)]
        script = self.path.with_name(f"{binary.name}-on-{self.path.name}")
        script.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
        script.chmod(0o755)
        return script

    @contextmanager
    def full(self) -> Iterator[None]:
        """Keeps the disk full until the `with` block ends."""
        ballast = Path(f"/proc/{self.holder}/root{self.path}/ballast")
        try:
            ballast.write_bytes(bytes(DISK_BYTES + 1))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
        else:
            raise AssertionError(f"{self.path} holds more than {DISK_BYTES} bytes")
        yield
        ballast.unlink()


@contextmanager
def small_disk(path: Path) -> Iterator[Disk]:
    """Mounts a small tmpfs at `path` in a new mount namespace. It vanishes with the namespace's last process."""
    path.mkdir()
    script = f'mount -t tmpfs -o size={DISK_BYTES} tmpfs "$0" && echo mounted && exec cat'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, str(path)]
    with subprocess.Popen(command, env=child_environment(), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout is not None
        assert holder.stdout.readline() == b"mounted\n", "cannot mount a tmpfs in a user namespace"
        yield Disk(path, holder.pid)

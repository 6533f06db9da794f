"""The client commands of the `eddyline` binary."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness.environment import child_environment

# A load of the flights takes an unoptimized binary a minute or two.
COMMAND_TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class Outcome:
    status: int
    stdout: bytes
    stderr: bytes

    @property
    def text(self) -> str:
        """All that the user sees."""
        return (self.stdout + self.stderr).decode(errors="replace")


@dataclass(frozen=True)
class Commands:
    binary: Path
    # The working directory.
    directory: Path

    def succeed(self, *arguments: str | Path, stdin: bytes = b"") -> Outcome:
        outcome = self._run(arguments, stdin)
        assert outcome.status == 0, f"eddyline {arguments} exited with {outcome.status}:\n{outcome.text}"
        return outcome

    def fail(self, *arguments: str | Path) -> Outcome:
        """The command must fail in an orderly way, which neither a signal nor a panic is."""
        outcome = self._run(arguments, b"")
        assert outcome.status in (1, 2), f"eddyline {arguments} exited with {outcome.status}:\n{outcome.text}"
        return outcome

    @contextmanager
    def in_background(self, *arguments: str | Path) -> Iterator[subprocess.Popen[bytes]]:
        """Kills the command on the way out. Its output goes to the test's."""
        command = [self.binary, *arguments]
        with subprocess.Popen(command, cwd=self.directory, env=child_environment(), stdin=subprocess.DEVNULL) as child:
            try:
                yield child
            finally:
                child.kill()

    def _run(self, arguments: tuple[str | Path, ...], stdin: bytes) -> Outcome:
        done = subprocess.run(
            [self.binary, *arguments],
            cwd=self.directory,
            env=child_environment(),
            input=stdin,
            capture_output=True,
            timeout=COMMAND_TIMEOUT_SECONDS,
        )
        return Outcome(done.returncode, done.stdout, done.stderr)

"""The client commands of the `eddyline` binary."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness.environment import child_environment

# An unoptimized binary takes a minute or two to load the flights data set.
COMMAND_TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class Outcome:
    status: int
    stdout: bytes
    stderr: bytes

    @property
    def text(self) -> str:
        """Returns standard output followed by standard error."""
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
        """Runs a command that must exit with status 1 or 2. Ending in a panic or by a signal fails the test."""
        outcome = self._run(arguments, b"")
        assert outcome.status in (1, 2), f"eddyline {arguments} exited with {outcome.status}:\n{outcome.text}"
        return outcome

    @contextmanager
    def in_background(self, *arguments: str | Path) -> Iterator[subprocess.Popen[bytes]]:
        """Runs the command during the `with` block, and kills it afterwards. Its output joins the test's output."""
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

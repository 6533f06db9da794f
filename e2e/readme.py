"""Follows the README in this checkout: its block of cargo commands, then its server and its curl example."""

import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from harness.environment import child_environment
from harness.manual import LISTENING, PAGES, ROOT, Terminal, commands, find, in_background, left_to
from harness.waiting import TIMEOUT_SECONDS

# The time allowed for the server to start. The demo has already built the binary, but cargo may wait for a lock.
START_SECONDS = 600
PASSED_DOCTEST = re.compile(r"^test .* - Manual \(line \d+\).* ok$", re.M)


def run(command: str) -> str:
    """Runs the command, prints its output as it comes, and returns that output."""
    print(f"$ {command}", flush=True)
    start = time.monotonic()
    lines = []
    with subprocess.Popen(
        ["bash", "-c", command], cwd=ROOT, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, errors="replace"
    ) as process:
        assert process.stdout
        try:
            for line in process.stdout:
                print(line, end="", flush=True)
                lines.append(line)
        except BaseException:
            process.kill()
            raise
    assert process.returncode == 0, f"{command}\nexited with {process.returncode}"
    print(f"That took {time.monotonic() - start:.0f} s.", flush=True)
    return "".join(lines)


def build_and_test() -> None:
    output = "".join(run(command) for block in left_to("readme.py") for command, _ in commands(block.text))
    assert re.search(r"^eager: .*\n *lazy: ", output, re.M), "the demo did not compare two queries"
    assert len(PASSED_DOCTEST.findall(output)) == len(left_to("doctests")), "the manual's Rust was not compiled"


def serve_and_query(directory: Path) -> None:
    (serve,) = re.findall(r"Start a server with `(.+?)`", PAGES["README.md"].read_text())
    example = find(("README.md", "Send this twice")).text
    *_, (append, _), query = commands(example)
    # Use a temporary data directory, so that a developer's own ./eddyline-data is left alone.
    environment = child_environment({"EDDYLINE_DATA_DIR": str(directory / "data")})

    print(f"$ {serve}", flush=True)
    # `cargo run` execs the server, so signals reach it.
    # If the port is taken, the server exits before any request is sent.
    with in_background(serve, LISTENING, ROOT, environment, START_SECONDS) as server, Terminal(directory, {}) as user:
        print(user.shell(example))
        user.command(append, '{"error":{"code":"offset_already_exists"…')
        user.command(*query)
        server.terminate()
        assert server.wait(TIMEOUT_SECONDS) == 0, f"{serve} exited with {server.returncode} on SIGTERM"


if __name__ == "__main__":
    # Turn SIGTERM into an exception, so that the clean-up code kills the child processes.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    build_and_test()
    with TemporaryDirectory() as scratch:
        serve_and_query(Path(scratch))

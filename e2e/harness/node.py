"""One `eddyline serve` process."""

import json
import os
import signal
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from harness.environment import child_environment
from harness.waiting import wait_until


class StartError(Exception):
    """The node exited before it listened."""

    def __init__(self, status: int, log: str) -> None:
        super().__init__(f"eddyline serve exited with status {status}:\n{log}")
        self.status = status
        self.log = log


class Node:
    """An `eddyline serve` process. `directory/data` and `directory/node.log` are kept across its restarts.

    Unless `flags` has `--listen`, each start takes a new port, so read `url` again after a restart.
    """

    def __init__(self, binary: Path, directory: Path, *flags: str, env: Mapping[str, str] | None = None) -> None:
        self.data_dir = directory / "data"
        self.log_path = directory / "node.log"
        self.url = ""
        # Set if `flags` has `--pg-listen`.
        self.postgres_address = ""
        self.pid = 0
        self._command = [str(binary), "serve", *flags]
        for flag, value in (("--listen", "127.0.0.1:0"), ("--data-dir", str(self.data_dir)), ("--log-format", "json")):
            if flag not in flags:
                self._command += [flag, value]
        self._environment = child_environment(env)
        self._process: subprocess.Popen[bytes] | None = None
        self._log_start = 0

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def start(self) -> None:
        """Returns once the node listens."""
        assert not self.running, "the node is running already"
        self.log_path.parent.mkdir(parents=True, exist_ok=True)
        with self.log_path.open("ab") as log:
            self._log_start = log.tell()
            self._process = subprocess.Popen(
                self._command, env=self._environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        self.pid = self._process.pid
        try:
            self.url = wait_until(self._logged_url, f'a "listening" line in {self.log_path}')
        except BaseException:
            self.close()
            raise

    def kill(self) -> None:
        """SIGKILL. Returns once the process is gone."""
        process = self._signal(signal.SIGKILL)
        assert process.wait() == -signal.SIGKILL, f"the node ended before it was killed:\n{self.log()}"

    def terminate(self, timeout: float = 60) -> None:
        """Sends SIGTERM, waits for the process to exit, and asserts that its status is 0."""
        status = self._signal(signal.SIGTERM).wait(timeout)
        assert status == 0, f"the node exited with status {status} on SIGTERM:\n{self.log()}"

    def pause(self) -> None:
        """SIGSTOP. Returns once the process has stopped."""
        self._signal(signal.SIGSTOP)
        # WNOWAIT leaves an exit status for Popen to collect.
        change = os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        assert change is not None and change.si_code == os.CLD_STOPPED, "the node ended before it was paused"

    def resume(self) -> None:
        self._signal(signal.SIGCONT)

    def close(self) -> None:
        """Ends the process, whatever its state."""
        if self._process is not None:
            self._process.kill()
            self._process.wait()

    def log(self) -> str:
        """What the node has logged since its latest start."""
        return self.log_path.read_bytes()[self._log_start :].decode(errors="replace")

    def _signal(self, number: signal.Signals) -> subprocess.Popen[bytes]:
        assert self._process is not None, "the node was never started"
        assert self.running, f"the node ended by itself with status {self._process.returncode}:\n{self.log()}"
        self._process.send_signal(number)
        return self._process

    def _logged_url(self) -> str | None:
        assert self._process is not None
        if (status := self._process.poll()) is not None:
            raise StartError(status, self.log())
        # What follows the last line end may be half written.
        for line in self.log().split("\n")[:-1]:
            if line.startswith("{") and (event := json.loads(line)).get("message") == "listening":
                self.postgres_address = event.get("postgres", "")
                return str(event["url"]).rstrip("/")
        return None

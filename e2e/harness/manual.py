"""The fenced blocks of the manual, and a reader who tries them on an embedded server."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import chdir
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from harness.client import Client
from harness.node import Node
from harness.waiting import TIMEOUT_SECONDS

ROOT = Path(__file__).resolve().parents[2]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
DOCUMENTED_URL = "http://127.0.0.1:8740"
# All that an example finds on its PATH beside `eddyline`, so that a new one with cargo or kubectl fails at once.
PROGRAMS = ("awk", "bash", "curl", "env", "gzip", "mkdir", "openssl", "seq")
# Otherwise, what a plan shows would depend on how long the examples before it took.
NO_TIMERS = ("--fragment-age", "1d", "--idle-after", "1d")
CURL_HTTP_ERROR = 22

FENCE = re.compile(r"^(?P<indent> *)(?P<fence>```+|~~~+)(?P<language>.*)\n(?P<text>(?:.*\n)*?) *(?P=fence) *$", re.M)
SERVE = re.compile(r"(?:(?P<before>.*) && )?eddyline serve(?P<flags>.*)")


@dataclass(frozen=True)
class Block:
    page: str
    line: int
    language: str
    text: str
    # For `sql`: the `text` block that follows it directly.
    result: str | None = None

    def __str__(self) -> str:
        return f"the {self.language} block at {self.page}:{self.line}"


def blocks(page: str, markdown: str) -> list[Block]:
    assert not re.search("```|~~~", FENCE.sub("", markdown)), f"{page} has a fence that is quoted or not closed"
    found: list[Block] = []
    end = 0
    for match in FENCE.finditer(markdown):
        text = re.sub(f"(?m)^{match['indent']}", "", match["text"])
        block = Block(page, markdown.count("\n", 0, match.start()) + 1, match["language"].strip(), text)
        follows_sql = found and found[-1].language == "sql" and not markdown[end : match.start()].strip()
        if block.language == "text" and follows_sql and found[-1].result is None:
            found[-1] = replace(found[-1], result=text)
        else:
            found.append(block)
        end = match.end()
    return found


def shows(shown: str, output: str) -> bool:
    """White space aside. `…` is any text within a line, and alone on a line it is any lines."""

    def pattern(line: str) -> str:
        if line.strip() == "…":
            return "(?s:.*)"
        return r"\s*".join(".*" if part == "…" else re.escape(part) for part in re.findall(r"…|[^\s…]+", line))

    return re.fullmatch(r"\s*".join(map(pattern, shown.strip().splitlines())), output.strip()) is not None


def commands(script: str) -> Iterator[tuple[str, str | None]]:
    """Each command, with the comment lines right below it."""
    lines = script.splitlines()
    while lines:
        command = lines.pop(0)
        if not command.strip() or command.startswith("#"):
            continue
        while command.endswith("\\") or subprocess.run(["bash", "-nc", command], capture_output=True).stderr:
            assert lines, f"this command does not end: {command}"
            command += "\n" + lines.pop(0)
        shown = []
        while lines and lines[0].startswith("#"):
            shown.append(lines.pop(0)[1:])
        yield command, "\n".join(shown) or None


class Reader:
    """Has a server, a working directory and shell variables, which all last from one example to the next."""

    def __init__(self, binary: Path, directory: Path) -> None:
        self.binary = binary
        self.work = directory / "work"
        self.node = Node(binary, directory, *NO_TIMERS)
        self._directory = directory
        programs = directory / "bin"
        # Holds the documented address, since the real one changes when an example starts a server.
        self._variables = {"PATH": str(programs), "HOME": str(directory), "EDDYLINE_URL": DOCUMENTED_URL}

        programs.mkdir()
        (programs / "eddyline").symlink_to(binary)
        search_path = os.pathsep.join([os.environ["PATH"], os.environ["EDDYLINE_E2E_SERVICES"]])
        for name in PROGRAMS:
            program = shutil.which(name, path=search_path)
            assert program, f"the manual's examples need {name}"
            (programs / name).symlink_to(program)
        (directory / ".curlrc").write_text("silent\nfail-with-body\n")
        shutil.copytree(ROOT / "crds/examples", self.work / "crds/examples")

    def __enter__(self) -> Self:
        self.node.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.node.close()

    @property
    def client(self) -> Client:
        return Client(self.node.url)

    def define_variables(self, markdown: str) -> None:
        """Those that the prose gives, as in "the examples use `T=…`"."""
        for assignment in re.findall(r"`([A-Z]=[^`\s]+)`", FENCE.sub("", markdown)):
            self.shell(assignment)

    def serve(self, *flags: str) -> None:
        """Replaces the server. The data stays, unless the flags name another directory."""
        assert "--listen" not in "".join(flags), "the test chooses the address"
        self.node.terminate()
        self.node = Node(self.binary, self._directory, *NO_TIMERS, *flags)
        with chdir(self.work):
            self.node.start()

    def shell(self, script: str) -> None:
        for command, shown in commands(script):
            if serve := SERVE.fullmatch(command):
                assert shown is None, "a server's log is not compared"
                self.shell(serve["before"] or "")
                self.serve(*shlex.split(serve["flags"], comments=True))
                continue
            saved = self._directory / "variables"
            prelude = f"set -aeuo pipefail; trap 'env -0 > \"$HOME/{saved.name}\"' EXIT\n"
            is_refused = shown is not None and shown.lstrip().startswith('{"error"')
            self._run(["bash", "-c"], prelude + command, shown, CURL_HTTP_ERROR if is_refused else 0)
            entries = saved.read_text().replace(self.node.url, DOCUMENTED_URL).split("\0")[:-1]
            self._variables = dict(entry.split("=", 1) for entry in entries)

    def python(self, program: str) -> None:
        comments = re.search(r"(?:^#.*\n)+\Z", program, re.M)
        self._run([sys.executable, "-c"], program, re.sub("(?m)^#", "", comments[0]) if comments else None, 0)

    def sql(self, statement: str, shown: str | None) -> None:
        rows = self.client.query(statement)
        self._compare(shown, "\n".join(" ".join(map(str, row)) for row in rows))

    def _run(self, interpreter: list[str], source: str, shown: str | None, status: int) -> None:
        foreign = re.findall(r"\w+://\S+", source.replace(DOCUMENTED_URL, ""))
        assert not foreign, f"an example that runs may name only {DOCUMENTED_URL}, not {foreign}"
        done = subprocess.run(
            [*interpreter, source.replace(DOCUMENTED_URL, self.node.url)],
            cwd=self.work,
            env={name: value.replace(DOCUMENTED_URL, self.node.url) for name, value in self._variables.items()},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=TIMEOUT_SECONDS,
        )
        output = done.stdout.decode(errors="replace")
        assert done.returncode == status, f"{source}\nexited with {done.returncode}, not {status}:\n{output}"
        self._compare(shown, output)

    def _compare(self, shown: str | None, output: str) -> None:
        output = output.replace(self.node.url, DOCUMENTED_URL)
        assert shown is None or shows(shown, output), f"the manual shows:\n{shown}\nbut the output is:\n{output}"

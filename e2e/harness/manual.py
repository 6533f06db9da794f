"""Finds the fenced code blocks of the manual, and runs them on an embedded server as a reader would."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, chdir, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, Self

from harness.client import Client
from harness.node import Node
from harness.waiting import TIMEOUT_SECONDS, wait_until

ROOT = Path(__file__).resolve().parents[2]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
DOCUMENTED_URL = "http://127.0.0.1:8740"
# An example's PATH has only these programs and any that its test adds, so a stray cargo or kubectl fails at once.
PROGRAMS = ("awk", "base64", "bash", "curl", "env", "gzip", "mkdir", "openssl", "psql", "seq")
# These flags put off timed conversion and merging.
# Otherwise a query's plan would depend on how long earlier examples took.
NO_TIMERS = ("--fragment-age", "1d", "--idle-after", "1d")
CURL_HTTP_ERROR = 22
# A server logs this text once it has bound its port.
LISTENING = '"message":"listening"'

# Identifies a block by the name of its page and a piece of its text.
Key = tuple[str, str]

# The blocks that need more than an embedded server, under the name of the script or test that runs them.
# `left_to(name)` returns them in this order.
RUN_ELSEWHERE: dict[str, list[Key]] = {
    "readme.py": [("README.md", "cargo run -- demo")],
    "doctests": [("http.md", "use eddyline_api::")],
    "test_rsyslog_as_the_manual_configures_it": [("shipping.md", "omelasticsearch")],
    "test_the_manual_starts_a_cluster": [("operations.md", "EDDYLINE_CATALOG=")],
    "test_the_manual_moves_a_node_to_a_cluster_and_recovers_its_catalog": [
        ("backups.md", "eddyline restore backups --catalog"),
        ("backups.md", "eddyline recover"),
    ],
    "test_the_manual_installs_and_tends_one_pod": [
        ("kubernetes.md", "helm test"),
        ("kubernetes.md", "kubectl port-forward"),
        ("kubernetes.md", "kubectl patch"),
        ("monitoring.md", "serviceMonitor:"),
        ("monitoring.md", "helm upgrade"),
        ("monitoring.md", "kubectl describe"),
        ("canaries.md", "kubectl patch"),
    ],
    "test_the_manual_installs_a_scalable_cluster": [
        ("kubernetes.md", "catalog: {secretRef:"),
        ("kubernetes.md", "kubectl create secret"),
    ],
}

FENCE = re.compile(r"^(?P<indent> *)(?P<fence>```+|~~~+)(?P<language>.*)\n(?P<text>(?:.*\n)*?) *(?P=fence) *$", re.M)
SERVE = re.compile(r"(?:(?P<before>.*) && )?eddyline serve(?P<flags>.*)")


@dataclass(frozen=True)
class Block:
    page: str
    line: int
    language: str
    text: str
    # The expected output of a `sql` block, taken from the `text` block that directly follows it.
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


def blocks_of(page: str) -> list[Block]:
    return blocks(page, PAGES[page].read_text())


def names(key: Key, block: Block) -> bool:
    return key[0] == block.page and key[1] in block.text


def find(key: Key) -> Block:
    found = [block for block in blocks_of(key[0]) if names(key, block)]
    assert len(found) == 1, f"{key} names {len(found)} blocks"
    return found[0]


def left_to(place: str) -> list[Block]:
    return [find(key) for key in RUN_ELSEWHERE[place]]


def shows(shown: str, output: str) -> bool:
    """Whether `output` matches `shown`, the output that the manual shows, ignoring white space.

    In `shown`, `…` matches any text within a line. A line with only `…` matches any number of lines.
    """

    def pattern(line: str) -> str:
        if line.strip() == "…":
            return "(?s:.*)"
        return r"\s*".join(".*" if part == "…" else re.escape(part) for part in re.findall(r"…|[^\s…]+", line))

    return re.fullmatch(r"\s*".join(map(pattern, shown.strip().splitlines())), output.strip()) is not None


def commands(script: str) -> Iterator[tuple[str, str | None]]:
    """Yields each command of the script with its expected output: the comment lines right below it, if any."""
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


def filled_in(text: str, values: Mapping[str, str]) -> str:
    """Replaces each placeholder in `text` with its value.

    Fails if a placeholder is missing, since the example might then contact an address that the test did not choose.
    """
    for placeholder, value in values.items():
        assert placeholder in text, f"{placeholder} is no longer in:\n{text}"
        text = text.replace(placeholder, value)
    return text


@contextmanager
def in_background(
    command: str, sign: str, cwd: Path, env: Mapping[str, str], timeout: float = TIMEOUT_SECONDS
) -> Iterator[subprocess.Popen[bytes]]:
    """Starts the command, and yields once it has printed `sign`. Kills it when the `with` block ends."""
    with (
        NamedTemporaryFile() as log,
        subprocess.Popen(
            ["bash", "-c", f"exec {command}"], cwd=cwd, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        ) as process,
    ):

        def output() -> str:
            return Path(log.name).read_text(errors="replace")

        def has_printed() -> bool:
            assert process.poll() is None, f"{command} exited with {process.returncode}"
            return sign in output()

        try:
            wait_until(has_printed, f"{command} to print {sign}", timeout)
            yield process
        except Exception as error:
            error.add_note(f"the output of {command}:\n{output()}")
            raise
        finally:
            process.kill()


class Terminal:
    """Runs the manual's examples. Its directory, variables and background jobs last from one example to the next."""

    def __init__(self, directory: Path, programs: Mapping[str, Path | str], timeout: float = TIMEOUT_SECONDS) -> None:
        self.work = directory / "work"
        self.variables = {"PATH": str(directory / "bin"), "HOME": str(directory)}
        # The URLs that a command may name besides `DOCUMENTED_URL`.
        self.own_urls: list[str] = []
        self._directory = directory
        self._timeout = timeout
        self._cleanup = ExitStack()

        (directory / "bin").mkdir()
        search_path = os.pathsep.join([os.environ["PATH"], os.environ["EDDYLINE_E2E_SERVICES"]])
        for name, program in {**{name: shutil.which(name, path=search_path) for name in PROGRAMS}, **programs}.items():
            assert program, f"the manual's examples need {name}"
            (directory / "bin" / name).symlink_to(program)
        (directory / ".curlrc").write_text("silent\nfail-with-body\n")
        for folder in ("charts", "crds/examples"):
            shutil.copytree(ROOT / folder, self.work / folder)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._cleanup.__exit__(*error)

    @property
    def url(self) -> str:
        """The real URL that replaces `DOCUMENTED_URL` in the examples."""
        return DOCUMENTED_URL

    def define_variables(self, markdown: str) -> None:
        """Sets the shell variables that the page's prose defines, as in "the examples use `T=…`"."""
        for assignment in re.findall(r"`([A-Z]=[^`\s]+)`", FENCE.sub("", markdown)):
            self.shell(assignment)

    def shell(self, script: str) -> str:
        """Runs the script's commands, checks any output that it shows, and returns what they printed."""
        return "".join(self.command(command, shown) for command, shown in commands(script))

    def command(self, command: str, shown: str | None) -> str:
        saved = self._directory / "variables"
        prelude = f"set -aeuo pipefail; trap 'env -0 > \"$HOME/{saved.name}\"' EXIT\n"
        is_refused = shown is not None and shown.lstrip().startswith('{"error"')
        output = self._run(["bash", "-c"], prelude + command, shown, CURL_HTTP_ERROR if is_refused else 0)
        entries = saved.read_text().replace(self.url, DOCUMENTED_URL).split("\0")[:-1]
        self.variables = dict(entry.split("=", 1) for entry in entries)
        return output

    def start(self, command: str, sign: str) -> None:
        """Returns once the command has printed `sign`, and leaves it running."""
        self._cleanup.enter_context(in_background(self._localized(command), sign, self.work, self._environment()))

    def python(self, program: str) -> None:
        comments = re.search(r"(?:^#.*\n)+\Z", program, re.M)
        self._run([sys.executable, "-c"], program, re.sub("(?m)^#", "", comments[0]) if comments else None, 0)

    def _localized(self, source: str) -> str:
        known = (DOCUMENTED_URL, *self.own_urls)
        foreign = [url for url in re.findall(r"\w+://\S+", source) if not url.startswith(known)]
        assert not foreign, f"an example that runs may name only {known}, not {foreign}"
        return source.replace(DOCUMENTED_URL, self.url)

    def _environment(self) -> dict[str, str]:
        return {name: value.replace(DOCUMENTED_URL, self.url) for name, value in self.variables.items()}

    def _run(self, interpreter: list[str], source: str, shown: str | None, status: int) -> str:
        done = subprocess.run(
            [*interpreter, self._localized(source)],
            cwd=self.work,
            env=self._environment(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=self._timeout,
        )
        output = done.stdout.decode(errors="replace")
        assert done.returncode == status, f"{source}\nexited with {done.returncode}, not {status}:\n{output}"
        self._compare(shown, output)
        return output

    def _compare(self, shown: str | None, output: str) -> None:
        output = output.replace(self.url, DOCUMENTED_URL)
        assert shown is None or shows(shown, output), f"the manual shows:\n{shown}\nbut the output is:\n{output}"


class Reader(Terminal):
    """A terminal with an embedded server of its own."""

    def __init__(self, binary: Path, directory: Path) -> None:
        super().__init__(directory, {"eddyline": binary})
        self.binary = binary
        self.node = Node(binary, directory, *NO_TIMERS)
        # `_environment` swaps in the real URL for each command, because the real URL changes whenever
        # an example starts a server.
        self.variables["EDDYLINE_URL"] = DOCUMENTED_URL

    def __enter__(self) -> Self:
        self.node.start()
        self._cleanup.callback(lambda: self.node.close())
        return self

    @property
    def url(self) -> str:
        return self.node.url

    @property
    def client(self) -> Client:
        return Client(self.node.url)

    def serve(self, *flags: str) -> None:
        """Replaces the server. The data stays, unless the flags name another directory."""
        assert "--listen" not in "".join(flags), "the test chooses the address"
        self.node.terminate()
        self.node = Node(self.binary, self._directory, *NO_TIMERS, *flags)
        with chdir(self.work):
            self.node.start()

    def command(self, command: str, shown: str | None) -> str:
        if not (serve := SERVE.fullmatch(command)):
            return super().command(command, shown)
        assert shown is None, "a server's log is not compared"
        output = self.shell(serve["before"] or "")
        self.serve(*shlex.split(serve["flags"], comments=True))
        return output

    def sql(self, statement: str, shown: str | None) -> None:
        rows = self.client.query(statement)
        self._compare(shown, "\n".join(" ".join(map(str, row)) for row in rows))

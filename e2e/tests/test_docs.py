"""The manual's examples run as written and print what it shows. docs/contributing.md has the conventions."""

import json
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace

import pytest

from harness.client import Client, refusal
from harness.environment import child_environment
from harness.exchange import Reply, Request, exchange
from harness.manual import DOCUMENTED_URL, PAGES, Block, Reader, blocks, shows
from harness.node import Node
from harness.proxy import Forward, Proxy
from harness.waiting import TIMEOUT_SECONDS

# Pages that use the tables or files of others, and say so.
BUILDS_ON = {
    "http.md": ["README.md"],
    "input.md": ["README.md", "http.md"],
    "operations.md": ["README.md"],
    "sql.md": ["README.md"],
}

# Pages on which no block of these languages runs.
NOT_RUN_ON_PAGE = {
    "performance.md": ({"sh", "sql"}, "runs the benchmark, or needs its tables"),
    "contributing.md": ({"sh"}, "builds and tests"),
    "formats.md": ({"text"}, "a layout of bytes"),
}

# Single blocks that do not run, each known by its page and some of its text.
NOT_RUN = {
    ("README.md", "cargo run -- demo"): "builds",
    ("getting-started.md", "cargo install"): "builds",
    ("http.md", "use eddyline_api::"): "needs a Rust build",
    ("kubernetes.md", "helm install"): "needs Kubernetes",
    ("kubernetes.md", "kubectl port-forward"): "needs Kubernetes",
    ("kubernetes.md", "kubectl create secret"): "needs Kubernetes",
    ("kubernetes.md", "kubectl patch"): "needs Kubernetes",
    ("kubernetes.md", "catalog: {secretRef:"): "values for Helm",
    ("monitoring.md", "serviceMonitor:"): "values for Helm",
    ("monitoring.md", "kubectl describe"): "needs Kubernetes",
    ("operations.md", "EDDYLINE_CATALOG="): "needs a cluster",
    ("writing.md", "[OUTPUT]"): "needs Fluent Bit",
}


def put_retention(reader: Reader, block: Block) -> None:
    fragment = json.loads(block.text)
    table = reader.client.put_table("expiring", {"columns": [{"name": "at", "type": "timestamp"}], **fragment})
    assert table["spec"]["retention"] == fragment["retention"]


def apply_resources(reader: Reader, block: Block) -> None:
    (reader.work / "resources.yaml").write_text(block.text)
    reader.shell("eddyline apply -f resources.yaml")
    assert reader.client.stream("audit_logs", "billing")["state"] == "open"


def serve_with_tokens(reader: Reader, block: Block) -> None:
    tokens = reader.work / "tokens.yaml"
    tokens.write_text(block.text)
    with Node(reader.binary, reader.work / "guarded", "--tokens", str(tokens)) as node:
        ops, shipper = Client(node.url, "replace-me-1"), Client(node.url, "replace-me-2")
        ops.put_table("logs", {"columns": [{"name": "n", "type": "int64"}]})
        shipper.append("logs", None, [{"n": 1}])
        assert refusal(lambda: shipper.drop_table("logs")).code == "forbidden"


def run_with_any_counts(reader: Reader, block: Block) -> None:
    """The page shows the figures of a larger table than the README's."""
    reader.shell(block.text.replace("12,000 rows", "…").replace("Files: 3. Fragments: 1.", "Files: …. Fragments: …."))


# Blocks that are not run the way their language says, known as in NOT_RUN.
SPECIAL: dict[tuple[str, str], Callable[[Reader, Block], None]] = {
    ("changing-data.md", '{"retention":'): put_retention,
    ("kubernetes.md", "kind: Table"): apply_resources,
    ("operations.md", "token: replace-me-1"): serve_with_tokens,
    ("operations.md", "12,000 rows stored"): run_with_any_counts,
}

BY_LANGUAGE: dict[str, Callable[[Reader, Block], None]] = {
    "sh": lambda reader, block: reader.shell(block.text),
    "python": lambda reader, block: reader.python(block.text),
    "sql": lambda reader, block: reader.sql(block.text, block.result),
}


def blocks_of(page: str) -> list[Block]:
    return blocks(page, PAGES[page].read_text())


def names(key: tuple[str, str], block: Block) -> bool:
    return key[0] == block.page and key[1] in block.text


def way_to_run(block: Block) -> Callable[[Reader, Block], None] | None:
    languages, _ = NOT_RUN_ON_PAGE.get(block.page, (set(), ""))
    if block.language in languages or any(names(key, block) for key in NOT_RUN):
        return None
    way = next((way for key, way in SPECIAL.items() if names(key, block)), BY_LANGUAGE.get(block.language))
    assert way, f"{block} needs an entry in SPECIAL or NOT_RUN"
    return way


def follow(reader: Reader, page: str) -> None:
    reader.define_variables(PAGES[page].read_text())
    for block in blocks_of(page):
        if way := way_to_run(block):
            try:
                way(reader, block)
            except Exception as error:
                error.add_note(f"in {block}")
                raise


@pytest.fixture
def reader(binary: Path, tmp_path: Path) -> Iterator[Reader]:
    with Reader(binary, tmp_path) as reader:
        yield reader


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_of_a_page_run(reader: Reader, page: str) -> None:
    for each in [*BUILDS_ON.get(page, []), page]:
        follow(reader, each)


def test_the_python_writer_survives_lost_replies_and_a_crash(reader: Reader) -> None:
    (program,) = [block.text for block in blocks_of("writing.md") if block.language == "python"]
    reader.client.put_table("payments", {"columns": [{"name": name, "type": "int64"} for name in ("id", "cents")]})
    (reader.work / "payments.ndjson").write_text("".join(f'{{"id": {n}, "cents": 100}}\n' for n in range(40_000)))
    # What happens to each append in turn. The second is the repeat of the first.
    faults = ["lose the reply", "none", "refuse", "crash", "lose the request"]

    def fault(request: Request, forward: Forward) -> Reply | None:
        match faults.pop(0) if faults and request.method == "POST" else "none":
            case "none":
                return forward(request)
            case "refuse":
                return Reply(502, body=b"<html>")
            case "lose the reply":
                forward(request)
            case "crash":
                forward(request)
                writer.kill()
        return None

    with Proxy(SimpleNamespace(send=lambda request: exchange(reader.node.url, request)), fault) as proxy:
        command = [sys.executable, "-c", program.replace(DOCUMENTED_URL, proxy.url)]
        for status in (-signal.SIGKILL, 0, 0):
            with subprocess.Popen(command, cwd=reader.work, env=child_environment()) as writer:
                try:
                    assert writer.wait(TIMEOUT_SECONDS) == status
                finally:
                    writer.kill()
    assert not faults
    assert reader.client.query("SELECT count(*), count(DISTINCT id) FROM payments") == [(40_000, 40_000)]


def test_each_exception_names_one_block() -> None:
    for key in [*NOT_RUN, *SPECIAL]:
        assert sum(names(key, block) for block in blocks_of(key[0])) == 1, key


@pytest.mark.parametrize(
    ("markdown", "complaint"),
    [
        ("```toml\nnew = 1\n```", "needs an entry"),
        ("- A list\n\n  ```\n  no language\n  ```", "needs an entry"),
        ("```sh\necho open", "not closed"),
        ("```sh\nno-such-program\n```", "exited with 127"),
        ("```sh\ncurl http://127.0.0.1:8740/v1/tables/missing\n```", "exited with 22"),
        ("```sh\necho one\n# two\n```", "the manual shows"),
        ("```python\nprint(1)\n# 2\n```", "the manual shows"),
        ("```sql\nSELECT 1\n```\n\n```text\n2\n```", "the manual shows"),
    ],
)
def test_a_wrong_or_unaccounted_block_fails(reader: Reader, markdown: str, complaint: str) -> None:
    with pytest.raises(AssertionError, match=complaint):
        for block in blocks("new.md", markdown):
            way_to_run(block)(reader, block)


def test_only_an_ellipsis_leaves_output_out() -> None:
    assert shows('{"a":…,\n "b":2}', '{"a":[1],"b":2}\n')
    assert shows("one\n…\nfour", "one\ntwo\nthree\nfour")
    assert not shows("one …\nfour", "one two\nthree\nfour")
    assert not shows("one", "one\ntwo")

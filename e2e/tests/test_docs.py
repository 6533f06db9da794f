"""The manual's examples run as written and print what it shows. docs/contributing.md has the conventions."""

import json
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from types import SimpleNamespace

import pytest

from harness.client import Client, refusal
from harness.cluster import Cluster
from harness.environment import child_environment
from harness.exchange import Reply, Request, exchange
from harness.manual import (
    DOCUMENTED_URL,
    LISTENING,
    PAGES,
    ROOT,
    RUN_ELSEWHERE,
    Block,
    Key,
    Reader,
    Terminal,
    blocks,
    blocks_of,
    commands,
    filled_in,
    find,
    left_to,
    names,
    shows,
)
from harness.minio import ACCESS_KEY, SECRET_KEY, aws_environment
from harness.node import Node
from harness.postgres import Postgres
from harness.proxy import Forward, Proxy
from harness.services import free_port
from harness.waiting import TIMEOUT_SECONDS

# Maps a page to the pages whose tables or files its examples use. The page tells its reader so too.
BUILDS_ON = {
    "backups.md": ["README.md"],
    "connecting.md": ["README.md"],
    "http.md": ["README.md"],
    "input.md": ["README.md", "http.md"],
    "operations.md": ["README.md"],
    "sql.md": ["README.md"],
}

# Maps a page and a language to the reason why no block of that language is run on that page.
NOT_RUN_ON_PAGE = {
    ("performance.md", "sh"): "benchmarks, which need an optimized build and from 11 to 70 minutes more",
    ("contributing.md", "sh"): "ways to start the tests, these included, and their long modes",
    ("formats.md", "text"): "layouts of bytes, not commands",
}

# Maps each block that is never run to the reason. `RUN_ELSEWHERE` lists the blocks that other tests run.
NOT_RUN: dict[Key, str] = {
    ("getting-started.md", "cargo install"): "an optimized build of every dependency, for which CI has no time",
    ("kubernetes.md", "docker push"): "needs Docker and registries; kubernetes/run runs the script with buildah",
    ("writing.md", "[OUTPUT]"): "needs Fluent Bit, which neither Debian 12 nor conda-forge gives CI",
}
NOT_RUN_HERE = [*NOT_RUN, *chain(*RUN_ELSEWHERE.values())]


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
    """Runs the block but accepts any counts in its output, since the page shows a larger table than the README's."""
    reader.shell(block.text.replace("12,000 rows", "…").replace("Files: 3. Fragments: 1.", "Files: …. Fragments: …."))


def connect_to_a_free_port(reader: Reader, block: Block) -> None:
    address = f"127.0.0.1:{free_port()}"
    reader.own_urls.append(f"postgresql://{address}")
    reader.shell(block.text.replace("127.0.0.1:5432", address))


# Maps a block to the function that runs it, where the usual way for the block's language will not do.
SPECIAL: dict[Key, Callable[[Reader, Block], None]] = {
    ("changing-data.md", '{"retention":'): put_retention,
    ("connecting.md", "--pg-listen"): connect_to_a_free_port,
    ("kubernetes.md", "kind: Table"): apply_resources,
    ("operations.md", "token: replace-me-1"): serve_with_tokens,
    ("operations.md", "12,000 rows stored"): run_with_any_counts,
}

BY_LANGUAGE: dict[str, Callable[[Reader, Block], None]] = {
    "sh": lambda reader, block: reader.shell(block.text),
    "python": lambda reader, block: reader.python(block.text),
    "sql": lambda reader, block: reader.sql(block.text, block.result),
}


def way_to_run(block: Block) -> Callable[[Reader, Block], None] | None:
    if (block.page, block.language) in NOT_RUN_ON_PAGE or any(names(key, block) for key in NOT_RUN_HERE):
        return None
    way = next((way for key, way in SPECIAL.items() if names(key, block)), BY_LANGUAGE.get(block.language))
    assert way, f"{block} needs an entry in SPECIAL, RUN_ELSEWHERE or NOT_RUN"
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
    # The proxy applies these faults to successive appends. The second append is the writer's retry of the first.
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


def test_the_manual_starts_a_cluster(
    request: pytest.FixtureRequest, binary: Path, tmp_path: Path, cluster: Cluster
) -> None:
    (block,) = left_to(request.node.name)
    address = f"127.0.0.1:{free_port()}"
    urls = {
        "http://minio:9000": cluster.bucket.minio.url,
        "postgres://eddyline:password@postgres/eddyline": cluster.catalog.url,
        "s3://bucket/prefix": cluster.bucket.url,
        "http://node-1:8740": f"http://{address}",
    }
    others = {"KEY_ID=…": f"KEY_ID={ACCESS_KEY}", "ACCESS_KEY=…": f"ACCESS_KEY={SECRET_KEY}", "0.0.0.0:8740": address}
    *exports, (serve, _) = commands(filled_in(block.text, urls | others))

    with Terminal(tmp_path, {"eddyline": binary}) as terminal:
        terminal.own_urls += urls.values()
        (terminal.work / "tokens.yaml").write_text(find(("operations.md", "token: replace-me-1")).text)
        for export in exports:
            terminal.command(*export)
        terminal.start(serve, LISTENING)

        ops = Client(f"http://{address}", "replace-me-1")
        ops.put_table("logs", {"columns": [{"name": "n", "type": "int64"}]})
        ops.append("logs", None, [{"n": 1}])
        assert refusal(lambda: Client(f"http://{address}").count("logs")).code == "unauthenticated"
        # A second node sees the row, which proves that the example's node uses the shared catalog and bucket.
        assert Client(cluster.add_server().url).count("logs") == 1


def test_the_manual_moves_a_node_to_a_cluster_and_recovers_its_catalog(
    request: pytest.FixtureRequest, reader: Reader, cluster: Cluster, postgres: Postgres
) -> None:
    restore, recover = left_to(request.node.name)
    follow(reader, "README.md")
    reader.variables |= aws_environment(cluster.bucket.minio.url)

    for block, name, catalog in (
        (restore, "eddyline", cluster.catalog),
        (recover, "recovered", postgres.create_database()),
    ):
        urls = {f"postgres://eddyline:password@postgres/{name}": catalog.url, "s3://bucket/prefix": cluster.bucket.url}
        reader.own_urls += urls.values()
        reader.shell(filled_in(block.text, urls))

        cluster.catalog = catalog
        server = cluster.add_server()
        assert Client(server.url).count("logs") == 1
        assert Client(server.url).stream("logs", "web-1")["nextOffset"] == 1
        server.terminate()


def test_each_exception_names_a_block_of_its_own() -> None:
    found = [find(key) for key in [*NOT_RUN_HERE, *SPECIAL]]
    assert len(set(found)) == len(found)
    for page, language in NOT_RUN_ON_PAGE:
        assert language in {block.language for block in blocks_of(page)}, page


def test_each_place_that_blocks_are_left_to_is_part_of_the_checks() -> None:
    """Every key of `RUN_ELSEWHERE` must name a test or a script that CI runs.

    The key "doctests" is an exception: readme.py checks that those ran.
    """
    assert "\nstep follow_readme\n" in (ROOT / ".ci/run").read_text()
    command = [
        sys.executable,
        "-m",
        "pytest",
        "--collect-only",
        "--quiet",
        __file__,
        "tests/test_shippers.py",
        "kubernetes/tests",
    ]
    listing = subprocess.run(command, cwd=ROOT / "e2e", check=True, capture_output=True, text=True).stdout
    tests = {line.rpartition("::")[2] for line in listing.splitlines()}
    assert RUN_ELSEWHERE.keys() - tests == {"readme.py", "doctests"}


@pytest.mark.parametrize(
    ("markdown", "complaint"),
    [
        ("```toml\nnew = 1\n```", "needs an entry"),
        ("- A list\n\n  ```\n  no language\n  ```", "needs an entry"),
        ("```sh\necho open", "not closed"),
        ("```sh\nno-such-program\n```", "exited with 127"),
        ("```sh\ncurl http://127.0.0.1:8740/v1/tables/missing\n```", "exited with 22"),
        ("```sh\necho s3://bucket/prefix\n```", "may name only"),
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

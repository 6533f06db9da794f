"""Live tails across servers, with slow readers, and from the command line."""

import json
import socket
import subprocess
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path
from typing import Any

from harness.client import Client
from harness.cluster import Cluster
from harness.credentials import token_of, write_tokens
from harness.environment import child_environment
from harness.node import Node
from harness.waiting import TIMEOUT_SECONDS, wait_until

SPEC = {"columns": [{"name": "id", "type": "int64"}, {"name": "text", "type": "string"}], "clusterBy": ["id"]}


def open_tail(url: str, token: str = "") -> HTTPResponse:
    connection = HTTPConnection(url.removeprefix("http://"), timeout=TIMEOUT_SECONDS)
    connection.request("GET", "/v1/tables/t/tail", headers={"authorization": f"Bearer {token}", "connection": "close"})
    with socket.fromfd(connection.sock.fileno(), socket.AF_INET, socket.SOCK_STREAM) as same:
        same.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 18)
    response = connection.getresponse()
    assert response.status == 200
    return response


def next_line(tail: HTTPResponse) -> Any:
    return json.loads(tail.readline().strip() or tail.readline())


def test_a_tail_has_the_rows_of_other_servers_once_through_a_takeover_and_merges(cluster: Cluster) -> None:
    cluster.start(servers=3, workers=1)
    reader, victim, survivor = cluster.clients()
    reader.put_table("t", SPEC)
    victim.append("t", None, [{"id": -1}])
    tail = open_tail(reader.url)

    for turn in range(20):
        writer = victim if turn < 10 and turn % 2 else survivor
        writer.append("t", None, [{"id": 999 - turn * 50 - n} for n in range(50)])
        if turn == 9:
            cluster.server_at(victim.url).kill()
        elif turn in (4, 15):
            survivor.optimize("t")

    assert sorted(next_line(tail)["id"] for _ in range(1_000)) == list(range(1_000))
    survivor.optimize("t")
    survivor.append("t", None, [{"id": 5_000}])
    assert next_line(tail)["id"] == 5_000


def test_a_reader_that_stops_gets_an_error_and_holds_up_no_append(binary: Path, tmp_path: Path) -> None:
    with Node(binary, tmp_path) as node:
        client = Client(node.url)
        client.put_table("t", SPEC)
        tail = open_tail(node.url)
        for first in range(0, 20_000, 2_000):
            client.append("t", None, [{"id": first + n, "text": "x" * 1_000} for n in range(2_000)])
        wait_until(lambda: "too slow" in node.log(), "the server to give the reader up")

        ids = []
        while "error" not in (line := next_line(tail)):
            ids.append(line["id"])
        assert line["error"]["code"] == "overloaded"
        assert 0 < len(ids) < 20_000 and ids == list(range(len(ids)))


def test_a_revoked_token_ends_its_tail(binary: Path, tmp_path: Path) -> None:
    grants = {"admin": {"rights": "admin"}}
    write_tokens(tmp_path / "tokens", grants | {"reader": {"rights": "read"}})
    with Node(binary, tmp_path, "--tokens", str(tmp_path / "tokens")) as node:
        Client(node.url, token_of("admin")).put_table("t", SPEC)
        tail = open_tail(node.url, token_of("reader"))
        write_tokens(tmp_path / "tokens", grants)
        assert next_line(tail)["error"]["code"] == "unauthenticated"


def test_the_command_prints_rows_and_fails_when_the_server_stops(binary: Path, tmp_path: Path) -> None:
    with Node(binary, tmp_path) as node:
        Client(node.url).put_table("t", SPEC)
        command = [binary, "tail", "t", "--filter", "text = 'a&b'", "--url", node.url]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, env=child_environment(), text=True, **pipes) as tail:
            try:
                assert tail.stderr.readline() == "Following t.\n"
                Client(node.url).append("t", None, [{"id": 1, "text": "a"}, {"id": 2, "text": "a&b"}])
                assert json.loads(tail.stdout.readline()) == {"id": 2, "text": "a&b"}
                node.terminate()
                assert tail.wait(TIMEOUT_SECONDS) == 1
                assert tail.stdout.read() == "" and "shutting down" in tail.stderr.read()
            finally:
                tail.kill()

"""Tokens and TLS hold on every server, and between them."""

import socket
import ssl
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from harness.client import Client, refusal
from harness.cluster import STILL, Cluster
from harness.commands import Commands
from harness.credentials import Certificate, issue_certificate, token_of, write_tokens
from harness.exchange import NO_REPLY, Request
from harness.waiting import TIMEOUT_SECONDS
from harness.writers import SPEC, rows

GRANTS = {
    "admin": {"rights": "admin"},
    "reader": {"rights": "read", "tables": ["ours"]},
    "writer": {"rights": "write", "tables": ["ours"]},
}
# Takes a token's name, and returns a client of each server that sends that token.
Clients = Callable[[str | None], list[Client]]


@pytest.fixture
def certificate(tmp_path: Path) -> Certificate:
    return issue_certificate(tmp_path / "tls")


@pytest.fixture
def clients(cluster: Cluster, certificate: Certificate, tmp_path: Path) -> Clients:
    """Starts three servers with tokens and TLS, and returns the function that makes clients for them.

    The tables `ours` and `theirs` each have a stream `s` with one row. The stream thus has an owner, to which the other
    two servers must forward.
    """
    write_tokens(tmp_path / "tokens.yaml", GRANTS)
    cluster.flags |= STILL | {
        "--tokens": str(tmp_path / "tokens.yaml"),
        "--tls-cert": str(certificate.chain),
        "--tls-key": str(certificate.key),
        "--tls-ca": str(certificate.authority),
    }
    cluster.start(workers=1)
    tls = ssl.create_default_context(cafile=certificate.authority)

    def connect(name: str | None) -> list[Client]:
        return [Client(url, name and token_of(name), tls) for url in cluster.urls()]

    admin = connect("admin")[0]
    for table in ("ours", "theirs"):
        admin.put_table(table, SPEC)
        admin.put_stream(table, "s")
        admin.append(table, "s", rows(table, 0, 1), 0)
    return connect


def test_forwarded_requests_keep_their_rights(clients: Clients) -> None:
    for offset, writer in enumerate(clients("writer"), start=1):
        reply = writer.append("ours", "s", rows("ours", offset, 1), offset)
        assert reply.headers["eddyline-owner"].startswith("https://")
    for reader in clients("reader"):
        assert reader.count("ours") == 4
        assert reader.stream("ours", "s")["nextOffset"] == 4


def test_forwarding_lends_no_rights(clients: Clients) -> None:
    for name, table, code in (
        (None, "ours", "unauthenticated"),
        ("stranger", "ours", "unauthenticated"),
        ("reader", "ours", "forbidden"),
        ("writer", "theirs", "forbidden"),
    ):
        for client in clients(name):
            assert refusal(partial(client.append, table, "s", rows("intruder", 1, 1), 1)).code == code
            assert refusal(partial(client.finalize, table, "s")).code == code
            assert refusal(partial(client.drop_table, table)).code == code
            assert refusal(partial(client.query, "SELECT * FROM ours UNION ALL SELECT * FROM theirs")).code == code
    admin = clients("admin")[0]
    assert (admin.count("ours"), admin.count("theirs")) == (1, 1)


def test_internal_routes_refuse_every_user(cluster: Cluster, clients: Clients) -> None:
    (streamlet, *_) = cluster.catalog.sql("SELECT id FROM streamlets")
    route = f"/internal/v1/streamlets/{streamlet}"
    for name in (None, *GRANTS):
        for client in clients(name):
            for request in (Request("GET", f"{route}/length"), Request("POST", f"{route}/seal")):
                assert refusal(partial(client.send, request)).status in (401, 403)
    assert streamlet in cluster.catalog.sql("SELECT id FROM streamlets")

    # The nodes' own secret gets an answer, which proves that the route refused above exists.
    (node_secret,) = cluster.catalog.sql("SELECT node_secret FROM identity")
    assert "entries" in replace(clients(None)[0], token=node_secret).call("GET", f"{route}/length")


def test_server_speaks_only_tls(clients: Clients) -> None:
    url = clients("admin")[0].url
    assert url.startswith("https://")
    with pytest.raises(NO_REPLY):
        Client(url.replace("https://", "http://")).call("GET", "/v1/tables")
    assert clients("admin")[0].count("ours") == 1


def test_handshake_that_stalls_is_given_up(clients: Clients) -> None:
    admin = clients("admin")[0]
    with socket.create_connection(("127.0.0.1", urlsplit(admin.url).port), TIMEOUT_SECONDS) as stalled:
        # The first bytes of a handshake record.
        stalled.sendall(b"\x16\x03\x01")
        assert admin.count("ours") == 1
        assert stalled.recv(1) == b""


def test_commands_need_the_token_and_the_authority(
    clients: Clients, certificate: Certificate, eddyline: Commands, tmp_path: Path
) -> None:
    (tmp_path / "rows.csv").write_text("writer,seq,payload\nload,1,x\n")
    url, trust = ("--url", clients(None)[0].url), ("--tls-ca", certificate.authority)
    count = ("--format", "csv", "SELECT count(*) AS n FROM ours")

    assert "token" in eddyline.fail("load", *url, *trust, "--token", token_of("reader"), "ours", "rows.csv").text
    eddyline.succeed("load", *url, *trust, "--token", token_of("writer"), "ours", "rows.csv")
    assert eddyline.succeed("sql", *url, *trust, "--token", token_of("reader"), *count).stdout.split() == [b"n", b"2"]

    assert "token" in eddyline.fail("sql", *url, *trust, *count).text
    wrong_trust = ("--tls-ca", issue_certificate(tmp_path / "other").authority)
    assert "certificate" in eddyline.fail("sql", *url, *wrong_trust, "--token", token_of("reader"), *count).text

"""Tokens, keys and passwords reach no log, error, status or help text."""

import base64
import json
import socket
import subprocess
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from harness.client import Client, refusal
from harness.cluster import Cluster
from harness.commands import Commands
from harness.credentials import issue_certificate, token_of, write_key, write_tokens
from harness.environment import child_environment
from harness.exchange import Request
from harness.minio import SECRET_KEY, aws_environment
from harness.node import Node, StartError
from harness.postgres import USER, Database
from harness.proxy import no_fault, s3_error
from harness.waiting import TIMEOUT_SECONDS, wait_until

SECRET = "hush4e1d7b"
SPEC = {"columns": [{"name": "v", "type": "string"}], "encryption": {"key": "k"}}
GRANTS = {"admin": {"rights": "admin"}, "reader": {"rights": "read"}}
STATUS_ROUTES = ("/v1/tables", "/v1/tables/t/streams", "/v1/cluster", "/v1/settings", "/metrics", "/readyz")


@pytest.fixture
def closed_address() -> Iterator[str]:
    """Yields an address that refuses connections. The port stays bound, so that nothing else can listen on it."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"


def assert_hidden(text: str, secrets: Iterable[str] = (SECRET,)) -> None:
    assert [line for secret in secrets for line in text.splitlines() if secret in line] == []


def with_password(url: str) -> str:
    assert f"{USER}@" in url
    return url.replace(f"{USER}@", f"{USER}:{SECRET}@")


def failed_start(node: Node) -> str:
    with pytest.raises(StartError) as failure, node:
        pass
    return failure.value.log


def test_cluster_shows_no_secret_at_any_log_level(cluster: Cluster, tmp_path: Path) -> None:
    key = write_key(tmp_path / "keys", "k")
    write_tokens(tmp_path / "tokens.yaml", GRANTS)
    cluster.catalog = Database(with_password(cluster.catalog.url))
    cluster.flags |= {
        "--tokens": str(tmp_path / "tokens.yaml"),
        "--keys": str(tmp_path / "keys"),
        "--log-level": "trace",
        "--server-timeout": "1h",
    }
    servers = [cluster.add_server(no_fault) for _ in range(2)]
    admins = [Client(server.url, token_of("admin")) for server in servers]
    admin = admins[0]
    admin.put_table("t", SPEC)
    admin.put_stream("t", "s")
    # Append through both servers, so that one of them has to forward the request and its token to the other.
    for offset, client in enumerate(admins):
        client.append("t", "s", [{"v": "a"}], offset)
    admin.optimize("t")
    assert admin.count("t") == 2

    errors = [refusal(partial(replace(admin, token=token_of(name)).drop_table, "t")) for name in ("reader", "other")]
    for proxy in cluster.proxies.values():
        proxy.fault = lambda request, forward: s3_error(403, "AccessDenied")
    errors.append(refusal(partial(admin.call, "POST", "/v1/tables/t/verify")))
    for proxy in cluster.proxies.values():
        proxy.fault = no_fault
    assert [error.status for error in errors] == [403, 401, 503]

    shown = [str(error) for error in errors]
    shown += [admin.send(Request("GET", route)).body.decode() for route in STATUS_ROUTES]
    shown += [str(admin.query(f"SELECT * FROM system.{name}")) for name in ("tables", "files", "streams", "queries")]
    logs = [server.log() for server in servers]
    assert all('"TRACE"' in log for log in logs)
    tokens = [token_of(name) for name in (*GRANTS, "other")] + cluster.catalog.sql("SELECT node_secret FROM identity")
    key_forms = [base64.b64encode(key).decode(), key.hex(), str(list(key))]
    assert_hidden("\n".join(shown + logs), [SECRET, SECRET_KEY, *tokens, *key_forms])


def test_catalog_that_cannot_be_used_is_reported_without_its_password(
    binary: Path, tmp_path: Path, cluster: Cluster
) -> None:
    url = with_password(cluster.catalog.url)
    for wrong in (
        f"{url}_absent",
        f"{url}?sslmode=require",
        f"{url}?sslmode=sometimes",
        url.replace("postgres://", "mysql://"),
        url.replace(SECRET, f"{SECRET}/{SECRET}"),
        f"host=127.0.0.1 password={SECRET}",
    ):
        flags = ("--catalog", wrong, "--store", cluster.bucket.url)
        log = failed_start(Node(binary, tmp_path, *flags, env=aws_environment(cluster.bucket.minio.url)))
        assert "catalog" in log
        assert_hidden(log)


def test_store_that_cannot_be_used_is_reported_without_its_secret(
    binary: Path, tmp_path: Path, cluster: Cluster, closed_address: str
) -> None:
    for endpoint in (cluster.bucket.minio.url, f"http://{closed_address}"):
        environment = aws_environment(endpoint) | {"AWS_SECRET_ACCESS_KEY": SECRET, "AWS_SESSION_TOKEN": SECRET}
        log = failed_start(Node(binary, tmp_path, "--store", cluster.bucket.url, env=environment))
        assert "the store is unavailable" in log
        assert_hidden(log)


def test_invalid_token_is_reported_by_its_name(binary: Path, tmp_path: Path) -> None:
    tokens = tmp_path / "tokens.yaml"
    write_tokens(tokens, GRANTS)
    with Node(binary, tmp_path, "--tokens", str(tokens)) as node:
        write_tokens(tokens, {"spaced": {"rights": "read", "token": f"{SECRET} {SECRET}"}})
        wait_until(lambda: "spaced" in node.log(), "the file to be refused")
        write_tokens(tokens, {name: {"rights": "read", "token": SECRET} for name in ("first", "twin")})
        wait_until(lambda: "twin" in node.log(), "the file to be refused")
        assert_hidden(node.log())
    log = failed_start(node)
    assert "twin" in log
    assert_hidden(log)


def test_invalid_key_is_reported_without_its_content(binary: Path, tmp_path: Path) -> None:
    (tmp_path / "keys").mkdir()
    with Node(binary, tmp_path, "--keys", str(tmp_path / "keys"), "--log-level", "debug") as node:
        for content in (f"{SECRET}!", f"{SECRET}AA"):
            (tmp_path / "keys" / "k").write_text(content)
            error = refusal(partial(Client(node.url).put_table, "t", SPEC))
            assert error.code == "key_unavailable"
            assert_hidden(f"{error}\n{node.log()}")


def test_commands_fail_without_showing_their_token(
    binary: Path, tmp_path: Path, eddyline: Commands, closed_address: str
) -> None:
    write_tokens(tmp_path / "tokens.yaml", GRANTS)
    with Node(binary, tmp_path, "--tokens", str(tmp_path / "tokens.yaml")) as node:
        for command in (("sql", "SELECT 1"), ("load", "t", "-"), ("verify", "t")):
            text = eddyline.fail(*command, "--url", node.url, "--token", SECRET).text
            assert "valid token" in text
            assert_hidden(text)
    text = eddyline.fail("sql", "--url", f"http://user:{SECRET}@{closed_address}", "--token", SECRET, "SELECT 1").text
    assert closed_address in text
    assert_hidden(text)


@pytest.mark.parametrize("command", ["serve", "sql", "load", "apply", "verify"])
def test_help_names_a_secret_variable_without_its_value(binary: Path, command: str) -> None:
    variable = "EDDYLINE_CATALOG" if command == "serve" else "EDDYLINE_TOKEN"
    environment = child_environment({variable: SECRET})
    text = subprocess.check_output([binary, command, "--help"], env=environment, text=True, timeout=TIMEOUT_SECONDS)
    assert variable in text
    assert_hidden(text)


@pytest.mark.parametrize(
    "content",
    [
        SECRET,
        f"- {SECRET}",
        f"- {{name: ops, token:{SECRET}, rights: admin}}",
        f"- {{name: ops, token: admin, rights: {SECRET}}}",
    ],
)
def test_malformed_tokens_are_reported_without_their_content(binary: Path, tmp_path: Path, content: str) -> None:
    tokens = tmp_path / "tokens.yaml"
    tokens.write_text(json.dumps([]))
    with Node(binary, tmp_path, "--tokens", str(tokens)) as node:
        tokens.write_text(content)
        wait_until(lambda: "keeping the earlier content" in node.log(), "the file to be refused")
        assert_hidden(node.log())
    assert_hidden(failed_start(node))


def test_invalid_tls_key_is_reported_without_its_content(binary: Path, tmp_path: Path) -> None:
    certificate = issue_certificate(tmp_path / "tls")
    lines = certificate.key.read_text().splitlines()
    for damaged in (" ".join(lines), "\n".join(lines[:-1]), "\n".join(lines[1:])):
        certificate.key.write_text(damaged)
        log = failed_start(
            Node(binary, tmp_path, "--tls-cert", str(certificate.chain), "--tls-key", str(certificate.key))
        )
        assert certificate.key.name in log
        assert_hidden(log, [lines[1], str(list(lines[1].encode()))[1:-1]])


def test_password_in_the_url_of_the_store_is_not_shown(binary: Path, tmp_path: Path, cluster: Cluster) -> None:
    environment = aws_environment(cluster.bucket.minio.url)
    assert_hidden(failed_start(Node(binary, tmp_path, "--store", f"s3://key:{SECRET}@absent/prefix", env=environment)))


def test_unknown_parameter_of_the_catalog_is_not_logged_with_its_value(cluster: Cluster) -> None:
    cluster.catalog = Database(f"{with_password(cluster.catalog.url)}?sslpassword={SECRET}")
    assert_hidden(cluster.add_server().log())


@pytest.mark.parametrize(("command", "variable"), [("serve", "EDDYLINE_STORE"), ("sql", "EDDYLINE_URL")])
def test_help_shows_no_password_of_a_url(binary: Path, command: str, variable: str) -> None:
    environment = child_environment({variable: f"http://user:{SECRET}@127.0.0.1"})
    assert_hidden(subprocess.check_output([binary, command, "--help"], env=environment, text=True))

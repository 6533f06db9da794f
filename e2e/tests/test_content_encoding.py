"""Bodies of rows in each `Content-Encoding`, also on their way to another server."""

import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import pyarrow
import pytest

from harness.client import Client, refusal
from harness.cluster import Cluster
from harness.exchange import Request
from harness.node import Node

SPEC = {"columns": [{"name": "v", "type": "string"}]}
ROWS = b"v\n" + b"abc\n" * 50_000
MAX_BODY_BYTES = 1 << 20
FRAME_BYTES = 1 << 16


def snappy_block(content: bytes) -> bytes:
    return bytes(pyarrow.compress(content, "snappy"))


def masked_crc32c(content: bytes) -> int:
    crc = 0xFFFFFFFF
    for byte in content:
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ (0x82F63B78 * (crc & 1))
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def snappy_frames(content: bytes) -> bytes:
    frames = b"\xff\x06\0\0sNaPpY"
    for start in range(0, len(content), FRAME_BYTES):
        part = content[start : start + FRAME_BYTES]
        frame = masked_crc32c(part).to_bytes(4, "little") + snappy_block(part)
        frames += b"\0" + len(frame).to_bytes(3, "little") + frame
    return frames


Compress = Callable[[bytes], bytes]
in_each_encoding = pytest.mark.parametrize(
    ("encoding", "compress"), [("deflate", zlib.compress), ("snappy", snappy_block), ("snappy", snappy_frames)]
)


@pytest.fixture
def client(binary: Path, tmp_path: Path) -> Iterator[Client]:
    with Node(binary, tmp_path, "--max-body-bytes", str(MAX_BODY_BYTES)) as node:
        Client(node.url).put_table("t", SPEC)
        yield Client(node.url)


def post(client: Client, encoding: str, body: bytes) -> None:
    client.send(Request("POST", "/v1/tables/t/rows", {"content-encoding": encoding}, body))


@in_each_encoding
def test_body_is_decoded_whole_or_not_at_all(client: Client, encoding: str, compress: Compress) -> None:
    body = compress(ROWS)
    for damaged in (body[:-3], body + b"more"):
        assert refusal(partial(post, client, encoding, damaged)).code == "invalid_request"
    post(client, encoding, body)
    assert client.query("SELECT v, count(*) FROM t GROUP BY v") == [("abc", 50_000)]


@in_each_encoding
def test_decoded_size_is_limited(client: Client, encoding: str, compress: Compress) -> None:
    error = refusal(partial(post, client, encoding, compress(b"a" * (MAX_BODY_BYTES + 1))))
    assert (error.code, error.details["limit"]) == ("too_large", MAX_BODY_BYTES)


def test_other_encodings_are_refused_by_name(client: Client) -> None:
    assert "zlib" in refusal(partial(post, client, "deflate", zlib.compress(ROWS, wbits=-15))).message
    assert "gzip, zstd, deflate or snappy" in refusal(partial(post, client, "br", ROWS)).message


def test_encoding_and_format_reach_the_owner_of_a_stream(cluster: Cluster) -> None:
    cluster.start(servers=2, workers=0)
    clients = cluster.clients()
    clients[0].put_table("t", SPEC)
    clients[0].put_stream("t", "s")
    headers = {"content-encoding": "deflate", "content-type": "application/json"}
    for offset, client in enumerate(clients):
        target = f"/v1/tables/t/streams/s/rows?offset={offset}&format=lines&lineColumn=v"
        client.send(Request("POST", target, headers, zlib.compress(b"[1] up\n")))
    assert clients[0].column("SELECT v FROM t") == ["[1] up"] * 2

"""The messages of PostgreSQL's protocol as bytes, for what no driver would send or show."""

import socket
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from harness.waiting import TIMEOUT_SECONDS

VERSION = 3 << 16


def message(tag: bytes, body: bytes = b"") -> bytes:
    return tag + struct.pack("!i", len(body) + 4) + body


def text(value: str) -> bytes:
    return value.encode() + b"\0"


STARTUP = message(b"", struct.pack("!i", VERSION) + b"user\0any\0database\0eddyline\0\0")
SYNC = message(b"S")


def query(sql: str) -> bytes:
    return message(b"Q", text(sql))


def parse(sql: str, types: Sequence[int] = ()) -> bytes:
    return message(b"P", text("") + text(sql) + struct.pack(f"!h{len(types)}i", len(types), *types))


def bind(values: Sequence[bytes] = (), is_binary: bool = False) -> bytes:
    formats = struct.pack("!hh", 1, is_binary)
    sized = b"".join(struct.pack("!i", len(value)) + value for value in values)
    return message(b"B", text("") + text("") + formats + struct.pack("!h", len(values)) + sized + formats)


def execute(most_rows: int = 0) -> bytes:
    return message(b"E", text("") + struct.pack("!i", most_rows))


def open_socket(address: str) -> socket.socket:
    host, _, port = address.rpartition(":")
    return socket.create_connection((host, int(port)), TIMEOUT_SECONDS)


class Session:
    def __init__(self, stream: socket.socket) -> None:
        self.send = stream.sendall
        self._input = stream.makefile("rb")

    def receive(self) -> tuple[bytes, bytes]:
        tag, length = struct.unpack("!ci", self._input.read(5))
        return tag, self._input.read(length - 4)

    def until_ready(self) -> list[tuple[bytes, bytes]]:
        """The messages before the next ReadyForQuery."""
        received = []
        while (next_message := self.receive())[0] != b"Z":
            received.append(next_message)
        return received

    def close(self) -> None:
        self._input.close()


@contextmanager
def session(address: str) -> Iterator[Session]:
    """Logs in to a server that asks for no password."""
    with open_socket(address) as stream:
        opened = Session(stream)
        try:
            opened.send(STARTUP)
            opened.until_ready()
            yield opened
        finally:
            opened.close()

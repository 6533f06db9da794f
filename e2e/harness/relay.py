"""A TCP relay on one address, whose packets the kernel can be told to drop."""

import ctypes
import socket
import struct
import threading
from contextlib import suppress
from typing import Self

SO_ATTACH_FILTER = 26
# A BPF program of one instruction, which accepts 0 bytes of each packet.
DROP_ALL = ctypes.create_string_buffer(struct.pack("HBBI", 0x06, 0, 0, 0))


class Relay:
    def __init__(self, address: tuple[str, int], target_port: int, target_host: str = "127.0.0.1") -> None:
        self._listener = socket.create_server(address)
        self._target = (target_host, target_port)
        self._clients: list[socket.socket] = []
        self._servers: list[socket.socket] = []
        self._is_dropping = False

    def __enter__(self) -> Self:
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        for connection in (self._listener, *self._clients, *self._servers):
            with connection, suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def drop_packets(self) -> None:
        """From now on, clients get no answer, no acknowledgement and no reset, as from a machine that lost power."""
        self._is_dropping = True
        for connection in (self._listener, *self._clients):
            connection.setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, struct.pack("HP", 1, ctypes.addressof(DROP_ALL)))

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection(self._target)
                self._clients.append(client)
                self._servers.append(server)
                for source, sink in ((client, server), (server, client)):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._copy, args=(source, sink), daemon=True).start()

    def _copy(self, source: socket.socket, sink: socket.socket) -> None:
        with suppress(OSError):
            while (data := source.recv(1 << 16)) and not self._is_dropping:
                sink.sendall(data)
            if not self._is_dropping:
                sink.shutdown(socket.SHUT_WR)

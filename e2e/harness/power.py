"""Simulates power losses for one directory. It needs a C compiler, but not root.

A node started with `VolatileDisk.environment` hands each of its syncs to this process. Syncing a file makes only its
content durable, and syncing a directory makes only its names durable. POSIX promises no more, although ext4 does more.
At a power loss, each change that was not synced is kept, dropped or torn at random.
"""

import os
import random
import resource
import shutil
import socket
import stat
import subprocess
import threading
import uuid
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

SECTOR_BYTES = 512

# A file's content, or a directory's entries.
Tree = bytes | dict[str, "Tree"]


def build_library(directory: Path) -> Path:
    library = directory / "syncs.so"
    source = Path(__file__).with_name("syncs.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-Wall", "-Werror", "-o", library, source], check=True)
    return library


@dataclass(frozen=True)
class Sync:
    """A sync that the node has asked for, and that has not happened yet."""

    # Relative to the disk's root.
    path: Path
    # If `path` is a directory, `added` and `removed` are the names that changed in it since its last sync.
    added: frozenset[str]
    removed: frozenset[str]


Moment = Callable[[Sync], bool]


@dataclass(eq=False)
class Inode:
    # Holding the file open keeps it readable after deletion, and stops its inode number from being reused.
    descriptor: int
    is_directory: bool
    synced_content: bytes = b""
    synced_entries: dict[str, "Inode"] = field(default_factory=dict)

    def content(self) -> bytes:
        return os.pread(self.descriptor, os.fstat(self.descriptor).st_size, 0)


class VolatileDisk:
    def __init__(self, root: Path, library: Path, seed: int) -> None:
        root.mkdir()
        self.root = root.resolve()
        # Selects the syncs that will report success but make nothing durable.
        self.ignores: Moment = lambda _: False
        # If set, a power loss drops every change that was not synced, instead of choosing at random.
        self.drops_all = False
        # Counts each kind of damage that the power losses so far have done.
        self.harm: Counter[str] = Counter()
        name = f"eddyline-syncs-{uuid.uuid4().hex}"
        self.environment = {"LD_PRELOAD": str(library), "SYNC_SOCKET": name}
        self._random = random.Random(seed)
        self._inodes: dict[int, Inode] = {}
        self._moment: Moment | None = None
        self._syncs_to_pass = 0
        self._stopped = False
        self._lock = threading.Lock()
        self._listener = socket.create_server(f"\0{name}", family=socket.AF_UNIX, backlog=1024)
        self._server = threading.Thread(target=self._serve, daemon=True)

    def __enter__(self) -> Self:
        # Raise the limit on open files, because every file seen since the last power loss is held open.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self._server.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._server.join()
        self._listener.close()
        self._forget()

    @property
    def stopped(self) -> bool:
        return self._stopped

    def stop_at(self, moment: Moment, passing: int = 0) -> None:
        """Lets `passing` syncs that match `moment` succeed, and makes the node die at the next one that matches.

        From then on, no sync succeeds until `resume` or `lose_power` is called.
        """
        with self._lock:
            self._moment, self._syncs_to_pass = moment, passing

    def resume(self) -> None:
        """Lets syncs succeed again without a power loss.

        Unsynced changes remain, and a later power loss can drop them.
        """
        with self._lock:
            self._moment, self._stopped = None, False

    def lose_power(self) -> None:
        """Damages the unsynced changes as a power loss would, and makes the rest durable.

        The node must not be running.
        """
        with self._lock:
            survivors = self._surviving_entries(self._inode(self.root))
            self._forget()
            shutil.rmtree(self.root)
            self._write(self.root, survivors)
        self.resume()

    def _serve(self) -> None:
        while True:
            try:
                connection, _ = self._listener.accept()
            except OSError:
                return
            with connection, suppress(ConnectionError):
                _, descriptors, _, _ = socket.recv_fds(connection, 1, 1)
                for descriptor in descriptors:
                    with self._lock:
                        is_done = self._sync(Path(f"/proc/self/fd/{descriptor}"))
                    os.close(descriptor)
                    if is_done:
                        connection.send(b"!")

    def _sync(self, link: Path) -> bool:
        if self._stopped:
            return False
        path = link.readlink()
        if not path.is_relative_to(self.root):
            return True
        inode = self._inode(link)
        entries = self._entries(inode) if inode.is_directory else {}
        names, synced_names = frozenset(entries), frozenset(inode.synced_entries)
        sync = Sync(path.relative_to(self.root), names - synced_names, synced_names - names)
        if self._moment is not None and self._moment(sync):
            self._syncs_to_pass -= 1
            if self._syncs_to_pass < 0:
                self._stopped = True
                return False
        if not self.ignores(sync):
            inode.synced_entries = entries
            inode.synced_content = b"" if inode.is_directory else inode.content()
        return True

    def _inode(self, path: Path | str, parent: Inode | None = None) -> Inode:
        descriptor = os.open(path, os.O_RDONLY, dir_fd=parent.descriptor if parent else None)
        status = os.fstat(descriptor)
        if status.st_ino in self._inodes:
            os.close(descriptor)
        else:
            self._inodes[status.st_ino] = Inode(descriptor, stat.S_ISDIR(status.st_mode))
        return self._inodes[status.st_ino]

    def _entries(self, directory: Inode) -> dict[str, Inode]:
        entries = {}
        for name in os.listdir(directory.descriptor):
            # Another of the node's threads may have removed `name` since the listing.
            with suppress(FileNotFoundError):
                entries[name] = self._inode(name, directory)
        return entries

    def _forget(self) -> None:
        while self._inodes:
            os.close(self._inodes.popitem()[1].descriptor)

    def _surviving_entries(self, directory: Inode) -> dict[str, Tree]:
        synced, present = directory.synced_entries, self._entries(directory)
        survivors: dict[str, Tree] = {}
        for name in sorted(synced.keys() | present.keys()):
            inode = synced.get(name) if self.drops_all else self._random.choice([synced.get(name), present.get(name)])
            if inode is not present.get(name):
                self.harm["name undone"] += 1
            if inode is not None:
                survivors[name] = self._surviving_entries(inode) if inode.is_directory else self._surviving_bytes(inode)
        return survivors

    def _surviving_bytes(self, file: Inode) -> bytes:
        synced, present = file.synced_content, file.content()
        if synced == present:
            return synced
        fate = "dropped" if self.drops_all else self._random.choice(["kept", "dropped", "cut short", "torn"])
        self.harm[f"content {fate}"] += 1
        if fate == "kept":
            return present
        if fate == "dropped":
            return synced
        if fate == "cut short":
            # The changes reached the disk only up to a random byte.
            end = self._random.randint(min(len(synced), len(present)), len(present))
            return present[:end] + synced[end:]
        # In a torn write, the new length is stored but only some sectors are.
        # The rest hold their old bytes, or zeros where the file grew.
        older = synced[: len(present)].ljust(len(present), b"\0")
        starts = range(0, len(present), SECTOR_BYTES)
        return b"".join(self._random.choice([older, present])[start : start + SECTOR_BYTES] for start in starts)

    def _write(self, path: Path, tree: Tree) -> Inode:
        if isinstance(tree, bytes):
            path.write_bytes(tree)
            inode = self._inode(path)
            inode.synced_content = tree
        else:
            path.mkdir()
            inode = self._inode(path)
            inode.synced_entries = {name: self._write(path / name, child) for name, child in tree.items()}
        return inode

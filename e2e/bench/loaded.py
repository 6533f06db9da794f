"""Directories of stopped Eddyline nodes that stay in the work folder for later runs. Only read their tables."""

import hashlib
import os
import shutil
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from bench import scratch, tables
from bench.section import Setup


def begin_run(setup: Setup, reload: bool, keep: bool) -> None:
    """Discards this scale's nodes on `reload`, or if they were begun by another binary and `keep` is not set."""
    with setup.binary.open("rb") as binary:
        digest = hashlib.file_digest(binary, "sha256").hexdigest()
    root = _root(setup)
    stamp = root / "loaded-by"
    is_foreign = not stamp.exists() or stamp.read_text() != digest
    if root.exists() and (reload or (is_foreign and not keep)):
        shutil.rmtree(root)
    root.mkdir(parents=True, exist_ok=True)
    if not stamp.exists():
        stamp.write_text(digest)


def node_dir(setup: Setup, names: Collection[str]) -> Path:
    """The node that most sections share. It gets each of these tables, optimized, when that is first asked for."""
    directory = _shared_dir(setup)
    for name in names:
        if not _marker(directory, name).exists():
            scratch.prepare(setup.binary, directory, [tables.table(setup, name)])
            _marker(directory, name).touch()
    return directory


def adopt(setup: Setup, directory: Path, names: Iterable[str]) -> None:
    """Makes a stopped node with these tables the shared one, unless there is one."""
    if not _shared_dir(setup).exists():
        for name in names:
            _marker(directory, name).touch()
        directory.rename(_shared_dir(setup))


def own_node_dir(setup: Setup, name: str, make: Callable[[Path], object]) -> Path:
    """A node for one section. Unless an earlier run finished it, `make` creates it at the path that it is given."""
    directory = _root(setup) / name
    if not directory.exists():
        partial = _root(setup) / f"{name}.partial"
        if partial.exists():
            shutil.rmtree(partial)
        make(partial)
        partial.rename(directory)
    return directory


def copy(source: Path, destination: Path) -> Path:
    """A node's directory whose tables may be changed."""
    shutil.copytree(source / "data", destination / "data", copy_function=_link_or_copy)
    return destination


def _link_or_copy(source: str, destination: str) -> None:
    """Files and their indexes never change, so the copy of a node can share them."""
    if source.endswith((".parquet", ".index")):
        os.link(source, destination)
    else:
        shutil.copy(source, destination)


def _root(setup: Setup) -> Path:
    return tables.kept_path(setup, "eddyline")


def _shared_dir(setup: Setup) -> Path:
    return _root(setup) / "shared"


def _marker(directory: Path, table: str) -> Path:
    """Written once the table is complete."""
    return directory / f"has-{table}"

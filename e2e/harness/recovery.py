"""What the tests of `eddyline backup`, `restore` and `recover` have in common."""

import shlex
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from harness.cluster import Cluster
from harness.commands import Commands
from harness.minio import aws_environment
from harness.node import Node


def with_buckets_at(endpoint: str, eddyline: Commands, prefix: str = "") -> Commands:
    """Returns commands whose environment has MinIO's credentials and this endpoint."""
    variables = [f"{prefix}{name}={value}" for name, value in aws_environment(endpoint).items()]
    launcher = Path(tempfile.mkdtemp(prefix="launcher-", dir=eddyline.directory)) / "eddyline"
    launcher.write_text(f'#!/bin/sh\nexec {shlex.join(["env", *variables, str(eddyline.binary)])} "$@"\n')
    launcher.chmod(0o755)
    return replace(eddyline, binary=launcher)


def place_of(cluster: Cluster) -> list[str]:
    """The flags that name the cluster's catalog and store."""
    return ["--catalog", cluster.url_of(cluster.catalog), "--store", cluster.bucket.url]


def lose_catalog(data_dir: Path) -> None:
    for path in data_dir.glob("catalog.db*"):
        path.unlink()


def recover_from_store(node: Node, eddyline: Commands) -> None:
    """Kills an embedded node, deletes its catalog, and starts the node on a recovered one."""
    node.kill()
    lose_catalog(node.data_dir)
    eddyline.succeed("recover", "--data-dir", node.data_dir)
    node.start()


def restore_from_backup(node: Node, eddyline: Commands) -> None:
    """Backs up an embedded node, deletes all its data, and starts the node on the restored backup."""
    eddyline.succeed("backup", "backup", "--url", node.url)
    node.kill()
    shutil.rmtree(node.data_dir)
    eddyline.succeed("restore", "backup", "--data-dir", node.data_dir)
    node.start()


Comeback = Callable[[Node, Commands], None]
COMEBACKS: list[Comeback] = [recover_from_store, restore_from_backup]

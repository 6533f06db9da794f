"""Runs the Rust differential test with distributed queries.

Under plain `cargo test`, that test starts a single server. Here, that server joins a cluster with two others.
"""

import os
import subprocess
from pathlib import Path

import pytest

from harness.cluster import PATIENT, STILL, Cluster
from harness.minio import aws_environment

WORKSPACE = Path(__file__).parents[2]


@pytest.mark.cargo
def test_spreading_a_query_changes_no_answer(cluster: Cluster) -> None:
    cluster.flags = STILL | PATIENT
    cluster.start(servers=2, workers=0)
    joining = aws_environment(cluster.bucket.minio.url) | {
        "EDDYLINE_CATALOG": cluster.catalog.url,
        "EDDYLINE_STORE": cluster.bucket.url,
        "EDDYLINE_SERVER_TIMEOUT": PATIENT["--server-timeout"],
    }
    done = subprocess.run(
        ["cargo", "test", "--workspace", "--test", "embedded", "differential::"],
        cwd=WORKSPACE,
        env=os.environ | {f"FOR_SERVER_{name}": value for name, value in joining.items()},
        stdout=subprocess.PIPE,
        text=True,
    )
    print(done.stdout)
    assert done.returncode == 0
    assert all(cluster.metric("eddyline_distributed_rows_total", [server]) > 0 for server in cluster.servers)

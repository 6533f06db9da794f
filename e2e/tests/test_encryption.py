"""Whoever has the bucket and the catalog, but not the key, learns no value."""

import re
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from harness.client import Client, refusal
from harness.cluster import STILL, Cluster
from harness.credentials import write_key
from harness.services import program

ZSTD_MAGIC = re.escape(bytes.fromhex("28b52ffd"))
SECRET = "hush-7f3a9c"
PUBLIC = "open-51d0be"


def spec(key: str | None) -> dict[str, Any]:
    columns = [{"name": "word", "type": "string"}, {"name": "n", "type": "int64"}]
    plain = {"columns": columns, "clusterBy": ["word"], "input": {"badRows": "divert"}}
    return plain if key is None else plain | {"encryption": {"key": key}}


def readable(data: bytes) -> bytes:
    """Returns `data` followed by the content of each zstd frame in it, so that a search finds compressed values too."""
    command = [program("zstd"), "--decompress", "--stdout"]
    starts = [match.start() for match in re.finditer(ZSTD_MAGIC, data)]
    return data + b"".join(subprocess.run(command, input=data[start:], capture_output=True).stdout for start in starts)


def readable_places(cluster: Cluster) -> dict[str, bytes]:
    dump = cluster.catalog.dump()
    blobs = [bytes.fromhex(digits) for digits in re.findall(r"\\x((?:[0-9a-f]{2})+)", dump)]
    places = {"catalog": dump.encode() + b"".join(map(readable, blobs))}
    return places | {name: readable(cluster.bucket.read(name)) for name in cluster.bucket.objects()}


def kinds_that_show(places: dict[str, bytes], value: bytes) -> set[str]:
    return {name.rpartition(".")[2] for name, data in places.items() if value in data}


@pytest.fixture
def keys(cluster: Cluster, tmp_path: Path) -> Path:
    directory = tmp_path / "keys"
    write_key(directory, "first")
    # Nothing is collected, so the bucket keeps all that was ever written.
    cluster.flags |= STILL | {"--keys": str(directory), "--garbage-grace": "1h"}
    return directory


@pytest.fixture
def client(cluster: Cluster, keys: Path) -> Client:
    """Returns a client of a server whose table `vault` has one row in Parquet and one in the log."""
    client = Client(cluster.add_server().url)
    client.put_table("vault", spec("first"))
    client.append("vault", None, [{"word": SECRET, "n": 1}])
    client.optimize("vault")
    client.append("vault", None, [{"word": SECRET, "n": 2}])
    status = client.status("vault")
    assert status["rosFiles"] > 0 and status["wosBytes"] > 0
    return client


def assert_vault_is_intact(client: Client) -> None:
    assert client.query("SELECT word, n FROM vault ORDER BY n LIMIT 5") == [(SECRET, 1), (SECRET, 2)]


def test_no_value_is_readable_in_bucket_or_catalog(cluster: Cluster, keys: Path) -> None:
    user_key = write_key(keys, "first")
    cluster.start(servers=2, workers=1)
    client, other = (Client(url) for url in cluster.urls())
    for table, key, word in (("vault", "first", SECRET), ("control", None, PUBLIC)):
        client.put_table(table, spec(key))
        for batch in range(2):
            good = [{"word": f"{word}-{n}", "n": n} for n in range(batch * 100, batch * 100 + 100)]
            assert client.append(table, None, [*good, {"n": word}]).json() == {"rows": 100, "rejected": 1}
            client.optimize(table)
        client.optimize(f"{table}_rejected")
        assert other.query(f"SELECT word FROM {table} WHERE word LIKE '%-19_' ORDER BY n LIMIT 1") == [(f"{word}-190",)]

    places = readable_places(cluster)
    assert kinds_that_show(places, PUBLIC.encode()) >= {"entry", "parquet", "catalog"}, "the search is blind"
    assert kinds_that_show(places, SECRET.encode()) == set()
    for form in (user_key, (keys / "first").read_bytes().strip()):
        assert kinds_that_show(places, form) == set()


def test_defaults_checkpoints_and_filters_are_not_readable(cluster: Cluster, keys: Path) -> None:
    cluster.start(servers=2, workers=0)
    client, other = cluster.clients()
    for table, key, word in (("vault", "first", SECRET), ("control", None, PUBLIC)):
        client.put_table(table, spec(key))
        client.put_stream(table, "s")
        client.append(table, "s", [{"n": 1}], 0, f"{word}-checkpoint")
        wider = spec(key) | {
            "columns": [*spec(key)["columns"], {"name": "added", "type": "string", "default": f"{word}-default"}]
        }
        assert client.put_table(table, wider)["spec"]["columns"][2]["default"] == f"{word}-default"
        client.append(table, "s", [{"n": 2}], 1)
        read = client.open_read(table, filter=f"added <> '{word}-filter'", columns=["added"])

        assert other.column(f"SELECT added FROM {table}") == [f"{word}-default"] * 2
        assert other.read_part(table, read["id"], 0).count(f"{word}-default".encode()) == 2
        assert other.stream(table, "s")["checkpoint"] == f"{word}-checkpoint"
        assert refusal(partial(other.append, table, "s", [{}], 0)).details["checkpoint"] == f"{word}-checkpoint"
        other.finalize(table, "s")
        client.optimize(table)
        assert refusal(partial(other.append, table, "s", [{}], 2)).details["checkpoint"] == f"{word}-checkpoint"

    places = readable_places(cluster)
    for kind in ("checkpoint", "default", "filter"):
        assert "catalog" in kinds_that_show(places, f"{PUBLIC}-{kind}".encode()), "the search is blind"
    assert kinds_that_show(places, SECRET.encode()) == set()
    assert cluster.catalog.sql('SELECT name FROM tables WHERE stored_columns LIKE \'%"fill":"%\'') == ["control"]


def test_rotation_rewrites_no_data_and_frees_the_old_key(cluster: Cluster, keys: Path, client: Client) -> None:
    before = cluster.bucket.objects("ros/"), cluster.bucket.objects("wos/")
    write_key(keys, "second")
    client.put_table("vault", spec("second"))
    (keys / "first").unlink()

    assert_vault_is_intact(Client(cluster.add_server().url))
    assert cluster.bucket.objects("ros/") == before[0]
    assert cluster.bucket.objects("wos/").items() >= before[1].items()


@pytest.mark.parametrize(
    "spoil", [lambda keys: (keys / "first").unlink(), lambda keys: write_key(keys, "first")], ids=["missing", "wrong"]
)
def test_bad_key_is_an_error_that_names_it(
    cluster: Cluster, keys: Path, client: Client, spoil: Callable[[Path], object]
) -> None:
    right_key = (keys / "first").read_bytes()
    client.put_table("plain", spec(None))
    cluster.servers[0].terminate()
    spoil(keys)

    locked_out = Client(cluster.add_server().url)
    for request in (
        partial(locked_out.query, "SELECT word FROM vault"),
        partial(locked_out.optimize, "vault"),
    ):
        error = refusal(request)
        assert (error.status, error.code) == (424, "key_unavailable")
        assert "first" in error.message
    # An append gets a 503, because the key may still arrive and a log shipper would drop its rows on a 4xx.
    error = refusal(partial(locked_out.append, "vault", None, [{"word": "x", "n": 3}]))
    assert (error.status, error.code, "first" in error.message) == (503, "unavailable", True)
    locked_out.append("plain", None, [{"word": PUBLIC}])
    assert locked_out.count("plain") == 1

    (keys / "first").write_bytes(right_key)
    assert_vault_is_intact(locked_out)

"""`eddyline backup` copies a node or a cluster while it runs, and `eddyline restore` makes either from the copy."""

import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest

from harness import samples
from harness.churn import Churn
from harness.client import Client, RetryingClient, refusal
from harness.cluster import PATIENT, STILL, Cluster, command_line
from harness.commands import Commands
from harness.credentials import token_of, write_key, write_tokens
from harness.exchange import Request, exchange
from harness.minio import Minio
from harness.node import Node, StartError
from harness.numbered import SPEC, assert_holds, numbered
from harness.postgres import Postgres
from harness.proxy import Hold, Proxy, is_file_put
from harness.recovery import place_of, with_buckets_at
from harness.waiting import TIMEOUT_SECONDS
from harness.writers import TABLE

# A stream server merges nothing by itself, so its objects change only when the test says so.
QUIET = STILL | PATIENT | {"--role": "stream-server"}
UNFINISHED = "holds a restore that did not finish"


@dataclass(frozen=True)
class Report:
    name: str
    copied: int
    objects: int


def back_up(eddyline: Commands, url: str, *flags: str, to: str = "backup") -> Report:
    text = eddyline.succeed("backup", to, "--url", url, *flags).text
    found = re.match(r"Backup (\S+) is complete\. Copied (\d+) of (\d+) objects, ", text)
    assert found, text
    return Report(found[1], int(found[2]), int(found[3]))


def objects_in(backup: Path) -> dict[Path, tuple[int, int]]:
    """Each object's inode and time, of which one changes if the object is written again."""
    paths = sorted(path for path in backup.glob("objects/**/*") if path.is_file())
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in paths}


def add_file(client: Client, keys: range) -> None:
    """Adds the rows to the table `t`, and merges all its rows into one new file."""
    client.put_table("t", SPEC)
    client.append("t", None, numbered(keys))
    client.optimize("t")


@contextmanager
def restored(eddyline: Commands, *flags: str, source: str = "backup") -> Iterator[Client]:
    """Restores a backup, and runs an embedded node on it during the `with` block."""
    node = Node(eddyline.binary, eddyline.directory / "restored", *command_line(QUIET))
    eddyline.succeed("restore", source, "--data-dir", node.data_dir, *flags)
    with node:
        yield Client(node.url)
    shutil.rmtree(node.data_dir)


@contextmanager
def stalled_backup(eddyline: Commands, minio: Minio, url: str, to: str) -> Iterator[Callable[[], None]]:
    """Starts a backup that has the catalog, and gets no object until the yielded function lets it finish."""
    hold = Hold(lambda request: "/objects/" in request.target)
    with (
        Proxy(minio, lambda request, _: hold(request, partial(exchange, url))) as proxy,
        eddyline.in_background("backup", to, "--url", proxy.url) as process,
    ):

        def finish() -> None:
            hold.release()
            assert process.wait(2 * TIMEOUT_SECONDS) == 0

        hold.wait_for_request()
        yield finish


@pytest.fixture
def node(binary: Path, tmp_path: Path) -> Iterator[Node]:
    with Node(binary, tmp_path / "original", *command_line(QUIET)) as started:
        yield started


@pytest.fixture(scope="module")
def sample(binary: Path, tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A directory with a `backup` of an embedded node that has the sample tables, and with their `keys`."""
    directory = tmp_path_factory.mktemp("sample")
    write_key(directory / "keys", samples.KEY)
    with Node(binary, directory, "--keys", str(directory / "keys"), *command_line(QUIET)) as original:
        samples.fill(Client(original.url))
        back_up(Commands(binary, directory), original.url)
        samples.move_on(Client(original.url))
    shutil.rmtree(original.data_dir)
    return directory


def test_backups_of_a_cluster_under_load_restore_embedded_and_into_a_cluster(
    cluster: Cluster, postgres: Postgres, minio: Minio, eddyline: Commands
) -> None:
    eddyline, bucket = with_buckets_at(minio.url, eddyline), minio.create_bucket()
    # This is true once the collector has had time for objects that were retired after the backup began.
    overdue = "SELECT 1 FROM garbage, backups WHERE retired_at > pinned_since + 1000 AND "
    overdue += "retired_at < (SELECT min(heartbeat_at) FROM servers) - 3000"
    cluster.start(servers=2, workers=1)
    workload = Churn(cluster.urls)
    # A backup has a prefix of each stream, and each server has a default stream of its own.
    workload.writers[0].api = RetryingClient(lambda: cluster.urls()[:1])
    with workload:
        workload.wait_for_changes()
        before_first = workload.acknowledged()
        with stalled_backup(eddyline, minio, cluster.servers[0].url, bucket.url) as finish:
            # This merge retires what the backup has yet to copy.
            files = cluster.bucket.objects("ros/").keys()
            RetryingClient(cluster.urls).optimize(TABLE)
            workload.wait_until(lambda: cluster.catalog.sql(overdue), "garbage to wait for the backup")
            files &= cluster.bucket.objects("ros/").keys()
            finish()
        workload.wait_until(lambda: files - cluster.bucket.objects("ros/").keys(), "collection to go on")
        before_second = workload.acknowledged()
        back_up(eddyline, cluster.servers[1].url)
    workload.check_stopped(RetryingClient(cluster.urls))
    for old in cluster.nodes:
        old.kill()

    with restored(eddyline, source=bucket.url) as client:
        workload.check_copy(client, before_first)

    cluster.catalog, cluster.bucket = postgres.create_database(), minio.create_bucket()
    # With `PATIENT`, the test fails if the restored cluster waits for the old nodes to time out.
    cluster.flags = STILL | PATIENT
    eddyline.succeed("restore", "backup", *place_of(cluster))
    workload.check_copy(Client(cluster.add_server().url), before_second)


def test_embedded_node_becomes_a_cluster(sample: Path, cluster: Cluster, minio: Minio, eddyline: Commands) -> None:
    flags = ("--keys", sample / "keys", *place_of(cluster))
    outcome = with_buckets_at(minio.url, eddyline).succeed("restore", sample / "backup", *flags)
    assert "with the tables plain, secret." in outcome.text and "--keys" not in outcome.text

    cluster.flags = STILL | PATIENT | {"--keys": str(sample / "keys")}
    cluster.start(servers=2, workers=0)
    samples.assert_as_filled(cluster.clients()[0])
    samples.assert_streams_go_on(cluster.clients()[1])


def test_bucket_of_backups_takes_variables_of_its_own(
    node: Node, cluster: Cluster, minio: Minio, eddyline: Commands
) -> None:
    source = minio.create_bucket().url
    add_file(Client(node.url), range(10))
    with_buckets_at(minio.url, eddyline).succeed("backup", source, "--url", node.url)

    with Proxy(minio) as of_backups, Proxy(minio) as of_store:
        commands = with_buckets_at(of_store.url, with_buckets_at(of_backups.url, eddyline, "EDDYLINE_BACKUP_"))
        commands.succeed("restore", source, *place_of(cluster))

    for proxy, bucket in ((of_backups, source), (of_store, cluster.bucket.url)):
        assert {request.split("/")[1].partition("?")[0] for request in proxy.requests} == {bucket.split("/")[2]}
    assert Client(cluster.add_server().url).count("t") == 10


def test_encrypted_table_is_restored_without_its_key(
    sample: Path, binary: Path, tmp_path: Path, eddyline: Commands
) -> None:
    outcome = eddyline.succeed("restore", sample / "backup", "--data-dir", "data")
    assert "only the checksums were verified of the table secret" in outcome.text
    with Node(binary, tmp_path, "--keys", str(sample / "keys"), *command_line(QUIET)) as node:
        samples.assert_as_filled(Client(node.url))
        samples.assert_streams_go_on(Client(node.url))


def test_later_backup_copies_only_what_is_new(node: Node, eddyline: Commands, tmp_path: Path) -> None:
    client = Client(node.url)
    add_file(client, range(10))
    client.append("t", None, numbered(range(10, 20)))
    first, old = back_up(eddyline, node.url), objects_in(tmp_path / "backup")
    assert first.copied == first.objects == len(old) > 0
    assert back_up(eddyline, node.url).copied == 0

    client.append("t", None, numbered(range(20, 30)))
    last, now = back_up(eddyline, node.url), objects_in(tmp_path / "backup")
    assert (last.copied, last.objects, len(now)) == (1, len(old) + 1, len(old) + 1)
    assert old.items() < now.items()

    with restored(eddyline) as latest:
        assert_holds(latest, range(30))
    with restored(eddyline, "--backup", first.name) as earliest:
        assert_holds(earliest, range(20))


def test_keep_deletes_older_backups_and_the_objects_that_only_they_need(
    node: Node, eddyline: Commands, tmp_path: Path
) -> None:
    reports = []
    for first in (0, 10, 20):
        add_file(Client(node.url), range(first, first + 10))
        reports.append(back_up(eddyline, node.url, "--keep", "2"))
    deleted, *kept = reports
    assert sorted(path.stem for path in tmp_path.glob("backup/backups/*")) == [report.name for report in kept]
    assert len(objects_in(tmp_path / "backup")) == sum(report.objects for report in kept)

    assert "no such backup" in eddyline.fail("restore", "backup", "--backup", deleted.name, "--data-dir", "data").text
    with restored(eddyline, "--backup", kept[0].name) as client:
        assert_holds(client, range(20))
    assert "--keep" in eddyline.fail("backup", "backup", "--keep", "0", "--url", node.url).text


def cut_short(path: Path) -> None:
    path.write_bytes(path.read_bytes()[:-1])


def flip_bit(path: Path) -> None:
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "flags"),
    [(Path.unlink, []), (cut_short, []), (flip_bit, ["--verify"])],
    ids=["lost", "short", "flipped"],
)
def test_later_backup_copies_a_damaged_object_again(
    node: Node, eddyline: Commands, tmp_path: Path, damage: Callable[[Path], None], flags: list[str]
) -> None:
    add_file(Client(node.url), range(10))
    back_up(eddyline, node.url)
    (file,) = tmp_path.glob("backup/objects/**/*.parquet")
    content = file.read_bytes()
    damage(file)
    assert back_up(eddyline, node.url, *flags).copied == 1
    assert file.read_bytes() == content


def test_backup_that_is_cut_short_is_not_restored(node: Node, minio: Minio, eddyline: Commands) -> None:
    add_file(Client(node.url), range(10))
    with stalled_backup(eddyline, minio, node.url, "backup"):
        pass
    assert "holds no complete backup" in eddyline.fail("restore", "backup", "--data-dir", "data").text

    back_up(eddyline, node.url)
    add_file(Client(node.url), range(10, 20))
    with stalled_backup(eddyline, minio, node.url, "backup"):
        pass
    with restored(eddyline) as client:
        assert_holds(client, range(10))


@pytest.mark.parametrize("kind", ["parquet", "index", "log", "manifest"])
@pytest.mark.parametrize("damage", [Path.unlink, cut_short, flip_bit], ids=["lost", "short", "flipped"])
def test_damaged_backup_is_refused(
    sample: Path, eddyline: Commands, tmp_path: Path, kind: str, damage: Callable[[Path], None]
) -> None:
    shutil.copytree(sample / "backup", tmp_path / "backup")
    victim = max(tmp_path.glob(f"backup/**/*.{kind}"))
    damage(victim)
    text = eddyline.fail("restore", "backup", "--data-dir", "data").text
    assert ("holds no complete backup" if kind == "manifest" and not victim.exists() else victim.name) in text


def test_restore_that_met_damage_is_refused_until_it_is_repeated(
    sample: Path, binary: Path, eddyline: Commands, tmp_path: Path
) -> None:
    shutil.copytree(sample / "backup", tmp_path / "damaged")
    flip_bit(max(tmp_path.glob("damaged/**/*.log")))
    node = Node(binary, tmp_path, "--keys", str(sample / "keys"), *command_line(QUIET))
    assert "fails its checksum" in eddyline.fail("restore", "damaged", "--data-dir", node.data_dir).text
    with pytest.raises(StartError, match=UNFINISHED), node:
        pass
    assert UNFINISHED in eddyline.fail("recover", "--data-dir", node.data_dir).text

    eddyline.succeed("restore", sample / "backup", "--data-dir", node.data_dir)
    with node:
        samples.assert_as_filled(Client(node.url))


def test_restore_that_was_killed_is_refused_until_it_is_repeated(
    sample: Path, cluster: Cluster, minio: Minio, eddyline: Commands
) -> None:
    command, hold = ("restore", sample / "backup", *place_of(cluster)), Hold(is_file_put)
    with Proxy(minio, hold) as proxy, with_buckets_at(proxy.url, eddyline).in_background(*command):
        hold.wait_for_request()
    hold.release()
    cluster.flags = STILL | PATIENT | {"--keys": str(sample / "keys")}
    for start in (cluster.add_server, cluster.add_worker):
        with pytest.raises(StartError, match=UNFINISHED):
            start()

    with_buckets_at(minio.url, eddyline).succeed(*command)
    samples.assert_as_filled(Client(cluster.add_server().url))


def test_restore_overwrites_neither_a_store_nor_a_catalog(
    sample: Path, cluster: Cluster, postgres: Postgres, minio: Minio, eddyline: Commands
) -> None:
    cluster.flags = STILL | PATIENT
    client = Client(cluster.add_server().url)
    add_file(client, range(10))
    for catalog, bucket, fault in [
        (cluster.catalog, cluster.bucket, "is not empty"),
        (postgres.create_database(), cluster.bucket, "is not empty"),
        (cluster.catalog, minio.create_bucket(), "has been used with another store"),
    ]:
        place = ("--catalog", catalog.url, "--store", bucket.url)
        assert fault in with_buckets_at(minio.url, eddyline).fail("restore", sample / "backup", *place).text
    assert_holds(client, range(10))
    client.verify("t")


def test_only_an_admin_of_all_tables_may_back_up(binary: Path, tmp_path: Path, eddyline: Commands) -> None:
    others = {
        "reader": {"rights": "read"},
        "writer": {"rights": "write"},
        "owner": {"rights": "admin", "tables": ["t"]},
    }
    write_tokens(tmp_path / "tokens.yaml", others | {"admin": {"rights": "admin"}})
    with Node(binary, tmp_path, "--tokens", str(tmp_path / "tokens.yaml"), *command_line(QUIET)) as node:
        admin = Client(node.url, token_of("admin"))
        add_file(admin, range(10))
        assert (
            "admin of all tables" in eddyline.fail("backup", "b", "--url", node.url, "--token", token_of("owner")).text
        )
        assert not list(tmp_path.glob("b/**/*.*"))
        assert back_up(eddyline, node.url, "--token", token_of("admin")).copied > 0

        # It is no help to know the id of an admin's backup, and the name of an object.
        running = f"/v1/backups/{admin.call('POST', '/v1/backups')['id']}"
        (file,) = tmp_path.glob("backup/objects/**/*.parquet")
        fetch = Request("GET", f"{running}/objects/{file.name.partition('-')[2]}")
        requests = [Request("POST", "/v1/backups"), Request("GET", f"{running}/contents"), Request("DELETE", running)]
        for request in (*requests, fetch):
            assert refusal(partial(Client(node.url).send, request)).status == 401
            for name in others:
                assert refusal(partial(Client(node.url, token_of(name)).send, request)).status == 403
        assert admin.send(fetch).body == file.read_bytes()

"""`eddyline load` puts in all of its files or none, and only once."""

import gzip
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness.client import Client
from harness.cluster import STILL, Cluster
from harness.commands import Commands
from harness.exchange import Request
from harness.node import Node
from harness.proxy import Hold, is_log_put
from harness.waiting import wait_until

SPEC = {"columns": [{"name": "n", "type": "int64"}, {"name": "text", "type": "string"}]}
# A load has 4 appends of up to 4 MiB in flight, and one PUT may take them all. These files need more than two PUTs.
FILES = 12
ROWS_PER_FILE = 2_000
ROWS = FILES * ROWS_PER_FILE


def csv_of(numbers: range) -> bytes:
    return ("n,text\n" + "".join(f"{n},{str(n) * 400}\n" for n in numbers)).encode()


def assert_each_row_once(client: Client, rows: int) -> None:
    assert client.query("SELECT count(*), count(DISTINCT n), min(n), max(n) FROM t") == [(rows, rows, 0, rows - 1)]


@pytest.fixture
def files(tmp_path: Path) -> list[Path]:
    paths = [tmp_path / f"part-{number}.csv" for number in range(FILES)]
    for number, path in enumerate(paths):
        path.write_bytes(csv_of(range(number * ROWS_PER_FILE, (number + 1) * ROWS_PER_FILE)))
    return paths


@pytest.fixture
def client(binary: Path, tmp_path: Path) -> Iterator[Client]:
    with Node(binary, tmp_path) as node:
        Client(node.url).put_table("t", SPEC)
        yield Client(node.url)


@pytest.fixture
def stall(cluster: Cluster) -> Hold:
    """Starts two servers with the table `t`. Returns the `Hold` that stalls every log PUT after the first."""
    log_puts: list[Request] = []

    def is_later_log_put(request: Request) -> bool:
        if is_log_put(request):
            log_puts.append(request)
        return is_log_put(request) and len(log_puts) > 1

    hold = Hold(is_later_log_put)
    cluster.flags |= STILL
    for _ in range(2):
        cluster.add_server(hold)
    Client(cluster.urls()[0]).put_table("t", SPEC)
    return hold


def test_bad_row_in_the_last_file_leaves_nothing_visible(client: Client, eddyline: Commands, files: list[Path]) -> None:
    with files[-1].open("a") as last:
        last.write("eleven,x\n")
    failure = eddyline.fail("load", "--url", client.url, "t", *files)
    assert files[-1].name in failure.text and "eleven" in failure.text
    assert client.count("t") == 0

    files[-1].write_text(files[-1].read_text().replace("eleven", str(ROWS)))
    eddyline.succeed("load", "--url", client.url, "t", *files)
    assert_each_row_once(client, ROWS + 1)


@pytest.mark.parametrize("given", [[], ["--id", "load-7"]])
def test_a_load_that_is_not_atomic_goes_on_as_its_error_says(
    client: Client, eddyline: Commands, files: list[Path], given: list[str]
) -> None:
    with files[-1].open("a") as last:
        last.write("eleven,x\n")
    failure = eddyline.fail("load", "--url", client.url, "--no-atomic", *given, "t", *files)
    assert 0 < client.count("t") < ROWS
    advice = re.search(r"give --id ([\w-]+)", failure.text)
    assert advice, failure.text

    files[-1].write_text(files[-1].read_text().replace("eleven", str(ROWS)))
    eddyline.succeed("load", "--url", client.url, "--no-atomic", "--id", advice[1], "t", *files)
    assert_each_row_once(client, ROWS + 1)


def test_files_become_visible_together(client: Client, eddyline: Commands, files: list[Path]) -> None:
    counts = {client.count("t")}
    with eddyline.in_background("load", "--url", client.url, "t", *files) as load:

        def has_ended() -> bool:
            ended = load.poll() is not None
            counts.add(client.count("t"))
            return ended

        wait_until(has_ended, "the load to end")
    assert (load.returncode, counts) == (0, {0, ROWS})


def test_killed_load_resumes(cluster: Cluster, stall: Hold, eddyline: Commands, files: list[Path]) -> None:
    client = Client(cluster.urls()[0])
    with eddyline.in_background("load", "--url", client.url, "t", *files) as load:
        stall.wait_for_request()
        assert load.poll() is None
    stall.release()
    begun = {stream["name"]: stream["nextOffset"] for stream in client.streams("t")}
    assert 0 < sum(begun.values()) < ROWS
    assert client.count("t") == 0

    assert "Resuming" in eddyline.succeed("load", "--url", client.url, "t", *files).text
    assert_each_row_once(client, ROWS)
    states = {stream["name"]: stream["state"] for stream in client.streams("t")}
    assert {states[name] for name in begun} == {"committed"}, "the load began anew"


def test_load_outlives_the_server_that_owns_its_stream(
    cluster: Cluster, stall: Hold, eddyline: Commands, files: list[Path], background: ThreadPoolExecutor
) -> None:
    # The first stream is placed on the first server. So the load enters through the second, which survives the kill.
    owner, entrance = cluster.servers
    load = background.submit(eddyline.succeed, "load", "--url", entrance.url, "t", *files)
    stall.wait_for_request()
    assert cluster.streamlets_of(owner)
    owner.kill()
    stall.release()

    load.result()
    assert_each_row_once(Client(entrance.url), ROWS)


def test_repeated_load_says_it_is_done_and_doubles_nothing(client: Client, eddyline: Commands, tmp_path: Path) -> None:
    (tmp_path / "rows.csv.gz").write_bytes(gzip.compress(csv_of(range(10))))
    assert "already" not in eddyline.succeed("load", "--url", client.url, "t", "rows.csv.gz").text
    client.optimize("t")

    # A repeated load is recognized by the contents of its files, not by their names.
    (tmp_path / "rows.csv.gz").rename(tmp_path / "renamed.csv.gz")
    assert "already" in eddyline.succeed("load", "--url", client.url, "t", "renamed.csv.gz").text
    assert_each_row_once(client, 10)


def test_load_from_standard_input_is_known_by_its_id(client: Client, eddyline: Commands) -> None:
    def load(load_id: str, numbers: range) -> str:
        return eddyline.succeed("load", "--url", client.url, "--id", load_id, "t", "-", stdin=csv_of(numbers)).text

    assert "already" not in load("monday", range(10))
    assert "already" in load("monday", range(10))
    assert "already" not in load("tuesday", range(10, 20))
    assert_each_row_once(client, 20)


def test_flags_shape_a_created_table_and_how_its_files_are_read(
    client: Client, eddyline: Commands, tmp_path: Path
) -> None:
    path = tmp_path / "accounts.txt"
    path.write_text("1:2:new\n1:1:old\n2:1:-\n")
    reading = ["--header", "false", "--delimiter", ":", "--null", "-"]
    shape = ["--primary-key", "column1", "--version-column", "column2", "--cluster-by", "column2,column1"]
    eddyline.succeed("load", "--url", client.url, "--create", *reading, *shape, "accounts", path)
    assert client.query("SELECT * FROM accounts ORDER BY 1") == [(1, 2, "new"), (2, 1, None)]
    assert client.table("accounts")["spec"]["clusterBy"] == ["column2", "column1"]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("rows", [3, 500])
def test_grown_file_is_not_loaded_again_without_an_id(
    client: Client, eddyline: Commands, tmp_path: Path, pack: Callable[[bytes], bytes], rows: int
) -> None:
    load = ("load", "--url", client.url, "t")
    (tmp_path / "rows").write_bytes(pack(csv_of(range(rows))))
    eddyline.succeed(*load, "rows")
    for name in ("rows", "renamed"):
        (tmp_path / name).write_bytes(pack(csv_of(range(rows + 2))))
        failure = eddyline.fail(*load, name).text
        assert "double" in failure and "--id" in failure
    assert_each_row_once(client, rows)

    eddyline.succeed(*load, "--id", "again", "rows")
    assert client.count("t") == 2 * rows + 2


def test_loaded_file_is_noticed_among_new_ones(client: Client, eddyline: Commands, files: list[Path]) -> None:
    eddyline.succeed("load", "--url", client.url, "t", files[0])
    assert files[0].name in eddyline.fail("load", "--url", client.url, "t", files[1], files[0]).text
    assert_each_row_once(client, ROWS_PER_FILE)


def test_file_that_was_loaded_inside_a_line_is_noticed(client: Client, eddyline: Commands, tmp_path: Path) -> None:
    client.put_table("log", {"columns": [{"name": "line", "type": "string"}]})
    load = ("load", "--url", client.url, "--format", "lines", "log")
    (tmp_path / "app.log").write_text("a\nb\npar")
    eddyline.succeed(*load, "app.log")
    (tmp_path / "app.log.1").write_text("a\nb\npartial\nd\n")
    assert "double" in eddyline.fail(*load, "app.log.1").text
    assert client.count("log") == 3


@pytest.mark.parametrize("names", [("short", "short"), ("short", "long"), ("long", "short")])
def test_files_of_one_load_do_not_double_each_other(
    client: Client, eddyline: Commands, tmp_path: Path, names: tuple[str, str]
) -> None:
    (tmp_path / "short").write_bytes(csv_of(range(3)))
    (tmp_path / "long").write_bytes(csv_of(range(50)))
    assert "begin with the same rows" in eddyline.fail("load", "--url", client.url, "t", *names).text
    assert client.count("t") == 0


def test_file_that_begins_anew_loads_with_a_warning(client: Client, eddyline: Commands, tmp_path: Path) -> None:
    (tmp_path / "batch.csv").write_bytes(csv_of(range(10)))
    assert "warning" not in eddyline.succeed("load", "--url", client.url, "t", "batch.csv").text
    (tmp_path / "batch.csv").write_bytes(csv_of(range(10, 20)))
    assert "was loaded before" in eddyline.succeed("load", "--url", client.url, "t", "batch.csv").text
    assert_each_row_once(client, 20)


def test_grown_file_loads_again_where_a_key_keeps_rows_single(client: Client, eddyline: Commands) -> None:
    client.put_table("keyed", {**SPEC, "primaryKey": ["n"]})
    for rows in (3, 5):
        eddyline.succeed("load", "--url", client.url, "keyed", "-", stdin=csv_of(range(rows)))
    assert client.count("keyed") == 5

import pytest

from kubernetes.harness.manifests import BODY, ID, cluster, stream, table
from kubernetes.harness.namespace import Namespace, Object, name_of
from kubernetes.harness.surroundings import EXAMPLES, CommandError

CATALOG = {"secretRef": {"name": "pg", "key": "url"}}
STORE = {"url": "s3://bucket/prefix"}
VERSION = {"name": "version", "type": "int64"}

# Each case is an invalid resource, and a word that the API server's refusal must contain.
REFUSED: dict[str, tuple[Object, str]] = {
    "catalog without store": (cluster("bad", catalog=CATALOG), "store"),
    "minimum above maximum": (
        cluster("bad", catalog=CATALOG, store=STORE, streamServers={"minReplicas": 3, "maxReplicas": 2}),
        "maxReplicas",
    ),
    "unknown setting": (cluster("bad", settings={"no_such_setting": 1}), "no_such_setting"),
    "unknown rights": (cluster("bad", tokens=[{"name": "t", "rights": "root"}]), "rights"),
    "ratio above one": (cluster("bad", settings={"min_filtered_ratio_for_lazy_final": 7}), "min_filtered_ratio"),
    "negative limit": (cluster("bad", settings={"max_memory_usage": -1}), "max_memory_usage"),
    "no throughput for a pod": (cluster("bad", streamServers={"throughputPerReplica": "0Mi"}), "more than 0"),
    "query servers of one pod": (cluster("bad", queryServers={}), "catalog"),
    "slowdown below one": (cluster("bad", settingsRollout={"maxSlowdown": 0.5}), "maxSlowdown"),
    "schedule in words": (cluster("bad", backup={"schedule": "every night", **STORE}), "schedule"),
    "token for no table name": (cluster("bad", tokens=[{"name": "t", "rights": "read", "tables": ["a-b"]}]), "tables"),
    "ratio of a table": (table("bad", settings={"min_filtered_ratio_for_lazy_final": 1.5}), "min_filtered_ratio"),
    **{
        f"type {kind}": (table("bad", columns=[ID | {"type": kind}]), "type")
        for kind in ["integer", "list<text>", "struct<a int64, b varchar>", "decimal(39,2)", "decimal"]
    },
    "duplicate column": (table("bad", columns=[ID, BODY, ID]), "Duplicate"),
    "clusterBy of no column": (table("bad", clusterBy=["id", "missing"]), "clusterBy"),
    "clusterBy of json": (table("bad", columns=[ID | {"type": "json"}], clusterBy=["id"]), "clusterBy"),
    "key of no column": (table("bad", primaryKey=["missing"]), "primaryKey"),
    "version without a key": (table("bad", versionColumn="id"), "primaryKey"),
    "retention of no column": (table("bad", retention={"column": "at", "period": "1d"}), "retention.column"),
    "retention in minutes": (table("bad", retention={"column": "id", "period": "6m"}), "whole hours"),
    "long commit delay": (table("bad", commitDelay="1m"), "10s"),
    "table without columns": (table("bad", columns=[]), "columns"),
    "unknown deletion policy": (table("bad", deletionPolicy="Shred"), "deletionPolicy"),
    "unknown stream type": (stream("bad", table="t", type="eventual"), "type"),
    "throughput that is no quantity": (stream("bad", table="t", throughput="fast"), "throughput"),
}
# Each case is a resource, a forbidden change to its spec, and a word that the refusal must contain.
FROZEN: dict[str, tuple[Object, Object, str]] = {
    "cluster of a table": (table("frozen"), {"cluster": "other"}, "cluster"),
    "name of a table": (table("frozen"), {"name": "other"}, "name"),
    "primary key": (table("frozen"), {"primaryKey": ["id"]}, "primaryKey"),
    "version column": (
        table("versioned", columns=[ID, VERSION], primaryKey=["id"]),
        {"versionColumn": "version"},
        "versionColumn",
    ),
    "table of a stream": (stream("frozen", table="frozen"), {"table": "other"}, "table"),
    "type of a stream": (stream("frozen", table="frozen"), {"type": "pending"}, "type"),
    "late restore": (cluster("main"), {"restoreFrom": STORE}, "restoreFrom"),
    "reopening a stream": (stream("ended", table="frozen", finalized=True), {"finalized": False}, "finalized"),
}


def test_api_server_accepts_every_example(namespace: Namespace) -> None:
    examples = sorted(EXAMPLES.glob("*.yaml"))
    assert examples
    for example in examples:
        # Use the default namespace, because the examples' names are already taken in the test's namespace.
        namespace.kubectl("create", "--namespace=default", "--dry-run=server", f"--filename={example}")


def test_api_server_accepts_the_widest_table_and_every_spelling_that_a_node_does(namespace: Namespace) -> None:
    kinds = ["UInt8", " list < list<uuid> > ", "decimal( 38 , 0 )", 'struct<a time, "b, ""c" list<struct<é json>>>']
    columns = [{"name": f"c{n}", "type": kind} for n, kind in enumerate(kinds)]
    columns += [ID, {"name": "Été", "type": "date"}]
    retention = {"column": "ÉTÉ", "period": "120m"}
    namespace.apply(
        table("spelled", columns=columns, clusterBy=["ID", "été"], retention=retention, commitDelay="500ms")
    )
    namespace.wait_until_ready("table/spelled")

    widest = [{"name": f"column_{n}", "type": "int64"} for n in range(2_000)]
    keys = [column["name"] for column in widest[-8:]]
    namespace.apply(table("widest", columns=widest, clusterBy=keys, primaryKey=keys), dry_run=True)


def test_field_that_never_bound_can_be_corrected(namespace: Namespace) -> None:
    namespace.apply(table("typo", cluster="mian"), stream("typo", table="tpyo"))
    assert "mian" in namespace.wait_until_not_ready("table/typo", "Waiting")
    assert "tpyo" in namespace.wait_until_not_ready("stream/typo", "Waiting")

    namespace.apply(table("typo", primaryKey=["id"]), stream("typo", table="typo", type="buffered"))

    assert namespace.wait_until_ready("stream/typo")["status"]["table"] == "typo"


@pytest.mark.parametrize("case", REFUSED)
def test_api_server_refuses_a_bad_spec(namespace: Namespace, case: str) -> None:
    manifest, word = REFUSED[case]
    with pytest.raises(CommandError, match=f"(?s)(is invalid|strict decoding error).*{word}"):
        namespace.apply(manifest, dry_run=True)


@pytest.mark.parametrize("case", FROZEN)
def test_api_server_refuses_to_change_what_is_fixed(namespace: Namespace, case: str) -> None:
    manifest, change, word = FROZEN[case]
    namespace.apply(table("frozen"), manifest)
    namespace.wait_until_ready(f"{manifest['kind']}/{name_of(manifest)}")
    with pytest.raises(CommandError, match=f"(?s)is invalid.*{word}"):
        namespace.apply(manifest | {"spec": manifest["spec"] | change}, dry_run=True)

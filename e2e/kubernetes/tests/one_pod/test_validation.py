import pytest

from kubernetes.harness.manifests import ID, cluster, stream, table
from kubernetes.harness.namespace import Namespace, Object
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
    "reopening a stream": (stream("ended", table="frozen", finalized=True), {"finalized": False}, "finalized"),
}


def test_api_server_accepts_every_example(namespace: Namespace) -> None:
    examples = sorted(EXAMPLES.glob("*.yaml"))
    assert examples
    for example in examples:
        # Use the default namespace, because the examples' names are already taken in the test's namespace.
        namespace.kubectl("create", "--namespace=default", "--dry-run=server", f"--filename={example}")


@pytest.mark.parametrize("case", REFUSED)
def test_api_server_refuses_a_bad_spec(namespace: Namespace, case: str) -> None:
    manifest, word = REFUSED[case]
    with pytest.raises(CommandError, match=f"(?s)(is invalid|strict decoding error).*{word}"):
        namespace.apply(manifest, dry_run=True)


@pytest.mark.parametrize("case", FROZEN)
def test_api_server_refuses_to_change_what_is_fixed(namespace: Namespace, case: str) -> None:
    manifest, change, word = FROZEN[case]
    namespace.apply(manifest)
    with pytest.raises(CommandError, match=f"(?s)is invalid.*{word}"):
        namespace.apply(manifest | {"spec": manifest["spec"] | change}, dry_run=True)

from urllib.parse import urlsplit

from harness.client import refusal
from harness.exchange import Request
from kubernetes.harness.connection import Connection
from kubernetes.harness.manifests import rows, stream, table
from kubernetes.harness.namespace import Namespace


def test_stream_applied_before_its_table_converges_and_reports_its_position(
    namespace: Namespace, api: Connection
) -> None:
    namespace.apply(stream("early", table="late"))
    assert "late" in namespace.wait_until_not_ready("stream/early", "Waiting")

    namespace.apply(table("late"))
    url = urlsplit(namespace.wait_until_ready("stream/early")["status"]["url"])

    assert url.netloc == f"main.{namespace.name}.svc:8740"
    api.send(Request("POST", url.path, {"content-type": "application/x-ndjson"}, b'{"id": 1}\n{"id": 2}\n'))
    status = namespace.wait_for("stream/early", lambda item: item["status"]["nextOffset"] == 2, "to advance")["status"]
    assert (status["state"], status["server"]) == ("open", api.stream("late", "early")["server"])


def test_finalized_stream_takes_no_more_rows(namespace: Namespace, api: Connection) -> None:
    namespace.apply(table("batches"), stream("batch", table="batches", name="batch.1"))
    namespace.wait_until_ready("stream/batch")
    api.append("batches", "batch.1", rows(2))

    namespace.patch("stream/batch", {"spec": {"finalized": True}})

    namespace.wait_for("stream/batch", lambda item: item["status"]["state"] == "finalized", "to be finalized")
    assert refusal(lambda: api.append("batches", "batch.1", rows(1))).code == "stream_finalized"
    assert api.count("batches") == 2


def test_deleting_a_stream_finalizes_it_only_if_its_policy_says_so(namespace: Namespace, api: Connection) -> None:
    namespace.apply(
        table("feeds"), stream("kept", table="feeds"), stream("closed", table="feeds", deletionPolicy="Finalize")
    )
    assert "finalizers" not in namespace.wait_until_ready("stream/kept")["metadata"]
    namespace.wait_until_ready("stream/closed")
    api.append("feeds", "kept", rows(2))
    api.append("feeds", "closed", rows(3))

    namespace.delete("stream/kept", "stream/closed")

    assert (api.stream("feeds", "kept")["state"], api.stream("feeds", "closed")["state"]) == ("open", "finalized")
    assert api.count("feeds") == 5


def test_stream_whose_table_is_gone_can_be_deleted(namespace: Namespace) -> None:
    namespace.apply(table("brief", deletionPolicy="Delete"), stream("orphan", table="brief", deletionPolicy="Finalize"))
    namespace.wait_until_ready("stream/orphan")

    namespace.delete("table/brief")
    namespace.delete("stream/orphan")

    assert not namespace.exists("stream/orphan")

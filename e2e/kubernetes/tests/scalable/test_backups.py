from harness.client import refusal
from kubernetes.harness.manifests import BODY, ID, cluster, rows
from kubernetes.harness.namespace import Namespace, condition, eventually
from kubernetes.harness.store import SERVERS, empty_catalog_and_store, new_store
from kubernetes.tests.scalable.conftest import SMALL


def test_scheduled_backup_of_one_pod_restores_into_a_scalable_cluster_and_a_writer_resumes(
    namespace: Namespace,
) -> None:
    place = empty_catalog_and_store(namespace)
    bucket = place["store"] | {"url": place["store"]["url"] + "-backups"}
    with new_store(namespace, "small", resources=SMALL["resources"]) as small:
        api = small.connect()
        api.put_table("t", {"columns": [ID, BODY]})
        api.put_stream("t", "s")
        api.append("t", "s", rows(3), offset=0, checkpoint="line 3")

        small.change(backup={"schedule": "* * * * *", **bucket})

        times = small.wait_for_condition("BackedUp", "BackedUp")["status"]["backup"]
        assert times["lastSuccessfulTime"] >= times["lastScheduleTime"]
        small.change(backup=None)
        eventually(lambda: not namespace.exists("cronjob/small-backup"), "the CronJob to go")

    with new_store(
        namespace, "grown", **place, **SMALL, restoreFrom=bucket | {"url": bucket["url"] + "-typo"}
    ) as grown:
        assert "no complete backup" in namespace.wait_until_not_ready(grown.reference, "RestoreFailed")
        assert grown.pods(SERVERS) == []

        grown.change(restoreFrom=bucket)

        api = grown.connect()
        assert any("with the table t" in event for event in namespace.events("grown", "Restored"))
        assert refusal(lambda: api.append("t", "s", rows(3), offset=0)).details["checkpoint"] == "line 3"
        api.append("t", "s", rows(2, 3), offset=3)

        # A cluster that is made again from the same file keeps what it has. The old one's objects may still be there.
        namespace.delete(grown.reference)
        namespace.apply(cluster("grown", **place, **SMALL, restoreFrom=bucket))
        assert grown.connect().column("SELECT id FROM t ORDER BY id") == [0, 1, 2, 3, 4]
        restored = condition(grown.wait_for_condition("Restored", "StoreInUse"), "Restored")
        assert restored["status"] == "False" and "nothing was restored" in restored["message"]

        grown.change(backup={"schedule": "* * * * *", "url": "s3://bucket", "secretRef": {"name": "mistyped"}})
        eventually(lambda: namespace.exists("cronjob/grown-backup"), "the CronJob")
        namespace.kubectl("create", "job", "now", "--from=cronjob/grown-backup")

        item = grown.wait_for_condition("BackedUp", "BackupFailed")
        assert "mistyped" in condition(item, "BackedUp")["message"] and condition(item)["status"] == "True"

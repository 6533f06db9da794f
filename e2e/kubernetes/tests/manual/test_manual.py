"""The manual's commands and values for Kubernetes, as written."""

from dataclasses import replace

import pytest

from harness.client import refusal
from harness.manual import find, left_to
from harness.postgres import Database
from kubernetes.harness.administrator import Administrator
from kubernetes.harness.namespace import Namespace, name_of
from kubernetes.harness.store import SERVERS, Store, empty_database
from kubernetes.harness.surroundings import CHART, EXAMPLES, given


@pytest.mark.usefixtures("monitoring_kinds")
def test_the_manual_installs_and_tends_one_pod(
    request: pytest.FixtureRequest, administrator: Administrator, namespace: Namespace, store: Store
) -> None:
    output = administrator.follow(left_to(request.node.name), {})

    api = store.connect()
    assert namespace.get(store.reference)["status"]["url"] == "http://main.eddyline.svc:8740"
    assert '"podsInForce":' in output
    (pod,) = store.pods(SERVERS)
    assert f"[pod/{name_of(pod)}/" in output
    assert store.wait_for_condition("SettingsInForce", "Canary")["status"]["settings"]["canary"]["phase"] == "Running"
    assert api.call("GET", "/v1/settings")["settings"]["query_plan_max_limit_for_lazy_materialization"] == 100

    selected = namespace.all("servicemonitors,prometheusrules", "--selector=release=prometheus")
    assert sorted(item["kind"] for item in selected) == ["PrometheusRule", "ServiceMonitor", "ServiceMonitor"]
    (dashboards,) = namespace.all("configmaps", "--selector=grafana_dashboard=1")
    assert dashboards["data"].keys() == {path.name for path in (CHART / "dashboards").glob("*.json")}

    namespace.kubectl("apply", "--filename=-", stdin=find(("kubernetes.md", "kind: Table")).text)
    namespace.wait_until_ready("stream/billing")
    assert api.stream("audit_logs", "billing")["state"] == "open"


def test_the_manual_installs_a_scalable_cluster(
    request: pytest.FixtureRequest, administrator: Administrator, namespace: Namespace, store: Store
) -> None:
    name = empty_database()
    catalog = f"{given('POSTGRES')}/{name}"
    urls = {
        "postgres://eddyline:password@postgres/eddyline": catalog,
        "http://minio:9000": given("S3_ENDPOINT"),
        "s3://bucket/prefix": f"s3://{given('S3_BUCKET')}/{name}",
    }
    keys = {"KEY_ID=…": f"KEY_ID={given('S3_ACCESS_KEY')}", "ACCESS_KEY=…": f"ACCESS_KEY={given('S3_SECRET_KEY')}"}
    administrator.own_urls += urls.values()

    administrator.follow(left_to(request.node.name), urls | keys)

    namespace.kubectl("apply", f"--filename={EXAMPLES / 'app-logs.yaml'}")
    namespace.wait_until_ready("stream/checkout")
    shipper = replace(store.connect(), token=namespace.secret("main-token-shipper", "token"))
    shipper.append("app_logs", "checkout", [{"at": 0, "message": "first"}], offset=0)
    assert refusal(lambda: shipper.drop_table("app_logs")).code == "forbidden"
    store.wait_for_replicas(SERVERS, 2)
    assert [server.count("app_logs") for server in store.connect_to_each_server()] == [1, 1]
    assert Database(catalog).number("SELECT count(*) FROM streams WHERE name = 'checkout'") == 1

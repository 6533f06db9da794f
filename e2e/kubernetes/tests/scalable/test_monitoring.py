import json
import math
import re
import secrets
from collections.abc import Iterator

import pytest

from harness.client import refusal
from kubernetes.harness.connection import Connection
from kubernetes.harness.manifests import BODY, ID, table
from kubernetes.harness.namespace import Namespace, Object, eventually, name_of
from kubernetes.harness.prometheus import Prometheus
from kubernetes.harness.release import Release
from kubernetes.harness.store import SERVERS, WORKERS, Store
from kubernetes.harness.surroundings import CHART

MONITORING = {"monitoring": {"serviceMonitor": {"enabled": True, "interval": "1s"}, "rules": {"enabled": True}}}
# This suffix is removed from the dashboards' queries, because it would make even a misspelt metric return data.
FALLBACK = " or vector(0)"
METRIC = re.compile(r"\b(?:eddyline|process)_\w+")
LABELS = {"eddyline_cluster"}


def panel_queries(panels: list[Object]) -> Iterator[str]:
    for panel in panels:
        yield from (target["expr"] for target in panel.get("targets", []))
        yield from panel_queries(panel.get("panels", []))


def dashboard_queries(store: Store) -> set[str]:
    variables = {"__rate_interval": "1m", "namespace": store.namespace.name, "cluster": store.name}
    dashboards = [json.loads(path.read_text()) for path in (CHART / "dashboards").glob("*.json")]
    return {
        re.sub(r"\$(\w+)", lambda variable: variables[variable[1]], query).removesuffix(FALLBACK)
        for dashboard in dashboards
        for query in panel_queries(dashboard["panels"])
    }


def use_every_feature(api: Connection) -> None:
    api.append("watched", None, [{"id": secrets.randbelow(1 << 30), "body": secrets.token_hex(64)} for _ in range(500)])
    api.query("SELECT * FROM watched WHERE id > 1000 ORDER BY id LIMIT 3")
    api.query("SELECT * FROM watched ORDER BY id LIMIT 3 SETTINGS query_plan_optimize_lazy_materialization = 0")
    refusal(lambda: api.append("watched", None, [{"id": "many"}]))
    refusal(lambda: api.put_table("keyless", {"columns": [ID], "encryption": {"key": "missing"}}))


@pytest.fixture
def optional_parts(namespace: Namespace, store: Store) -> Iterator[None]:
    """Gives the cluster query servers, a backup, a running canary, and a Table that is not ready."""
    bucket = namespace.get(store.reference)["spec"]["store"]
    store.wait_for_settings()
    store.change(
        queryServers={"maxReplicas": 0},
        backup=bucket | {"url": bucket["url"] + "-watched", "schedule": "@yearly"},
        settingsRollout={"strategy": "Canary", "duration": "1h", "percent": 50, "maxSlowdown": 100},
        settings={"max_execution_time": 299},
    )
    namespace.apply(table("homeless", cluster="none"))
    eventually(lambda: namespace.exists("cronjob/main-backup"), "the CronJob")
    namespace.kubectl("create", "job", "watched", "--from=cronjob/main-backup")
    yield
    namespace.delete("table/homeless")
    store.change(queryServers=None, backup=None, settingsRollout=None, settings=None)


@pytest.mark.usefixtures("optional_parts")
def test_prometheus_scrapes_every_pod_and_every_panel_and_alert_finds_its_series(
    release: Release, namespace: Namespace, store: Store, api: Connection
) -> None:
    store.change(compactionWorkers={"minReplicas": 1, "maxReplicas": 1})
    store.wait_for_replicas(WORKERS, 1)
    api.put_table("watched", {"columns": [ID, BODY]})
    rendered = release.render(MONITORING)
    (rules,) = [item for item in rendered if item["kind"] == "PrometheusRule"]
    alerts = [rule["expr"] for group in rules["spec"]["groups"] for rule in group["rules"]]
    panels = dashboard_queries(store)
    assert panels and alerts
    without_data = panels | {metric for alert in alerts for metric in METRIC.findall(alert)} - LABELS

    with Prometheus(namespace, [item for item in rendered if item["kind"] == "ServiceMonitor"]) as prometheus:

        def all_have_data() -> bool:
            use_every_feature(api)
            for query in list(without_data):
                if any(math.isfinite(value) for _, value in prometheus.query(query)):
                    without_data.remove(query)
            return not without_data

        try:
            eventually(all_have_data, "every query to return data")
        except TimeoutError as error:
            error.add_note("\n".join(sorted(without_data)))
            raise

        scraped = [(labels["pod"], labels.get("role", ""), up) for labels, up in prometheus.query("up")]
        expected = [(name_of(pod), role, 1.0) for role in [SERVERS, WORKERS] for pod in store.pods(role)]
        assert sorted(scraped) == sorted(expected + [(name_of(pod), "", 1.0) for pod in release.operators()])
        for alert in alerts:
            prometheus.query(alert)
    api.drop_table("watched")

"""A Prometheus that scrapes what ServiceMonitors select.

Debian builds Prometheus without Kubernetes discovery, so this module replaces both discovery and the Prometheus
Operator. It lists the pods once, and passes the ServiceMonitors' relabeling rules on to Prometheus.
"""

import json
import re
import subprocess
from collections.abc import Iterator, Sequence
from urllib.parse import urlencode

from harness.environment import child_environment
from harness.exchange import NO_REPLY, Request, exchange
from harness.services import Service, program
from kubernetes.harness.namespace import Namespace, Object, name_of


class Prometheus(Service):
    def __init__(self, namespace: Namespace, monitors: Sequence[Object]) -> None:
        jobs = [job for monitor in monitors for job in _jobs(namespace, monitor)]
        super().__init__()
        (self._directory / "prometheus.yaml").write_text(json.dumps({"scrape_configs": jobs}))

    def query(self, expression: str) -> list[tuple[dict[str, str], float]]:
        """The labels and the value of each series."""
        reply = exchange(self._url, Request("GET", f"/api/v1/query?{urlencode({'query': expression})}"))
        assert reply.status == 200, f"{expression}: {reply}"
        return [(series["metric"], float(series["value"][1])) for series in reply.json()["data"]["result"]]

    @property
    def _url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def _spawn(self, log: int) -> subprocess.Popen[bytes]:
        flags = ["--config.file=prometheus.yaml", "--storage.tsdb.path=data"]
        command = [program("prometheus"), *flags, f"--web.listen-address=127.0.0.1:{self.port}"]
        return subprocess.Popen(
            command, cwd=self._directory, env=child_environment(), stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )

    def _answers(self) -> bool:
        try:
            return exchange(self._url, Request("GET", "/-/ready")).status == 200
        except NO_REPLY:
            return False


def _jobs(namespace: Namespace, monitor: Object) -> Iterator[Object]:
    selector = ",".join(f"{key}={value}" for key, value in monitor["spec"]["selector"]["matchLabels"].items())
    services = namespace.all("services", f"--selector={selector}")
    for number, endpoint in enumerate(monitor["spec"]["endpoints"]):
        yield {
            "job_name": f"{name_of(monitor)}/{number}",
            "scrape_interval": endpoint["interval"],
            "honor_labels": endpoint.get("honorLabels", False),
            "static_configs": [group for item in services for group in _targets(namespace, item, endpoint["port"])],
            "relabel_configs": [
                {re.sub("[A-Z]", lambda capital: f"_{capital[0].lower()}", key): value for key, value in rule.items()}
                for rule in endpoint.get("relabelings", [])
            ],
        }


def _targets(namespace: Namespace, service: Object, port_name: str) -> Iterator[Object]:
    for part in namespace.all("endpointslices", f"--selector=kubernetes.io/service-name={name_of(service)}"):
        for endpoint in part["endpoints"] or []:
            (port,) = [port["port"] for port in part["ports"] if port["name"] == port_name]
            pod = namespace.get(f"pod/{endpoint['targetRef']['name']}")
            discovered = {"namespace": namespace.name, "pod_name": name_of(pod)}
            for key, value in pod["metadata"]["labels"].items():
                discovered["pod_label_" + re.sub(r"\W", "_", key)] = value
            # The Prometheus Operator gives these to every target.
            labels = {"namespace": namespace.name, "pod": name_of(pod), "job": name_of(service)}
            labels |= {f"__meta_kubernetes_{key}": value for key, value in discovered.items()}
            yield {"targets": [f"{endpoint['addresses'][0]}:{port}"], "labels": labels}

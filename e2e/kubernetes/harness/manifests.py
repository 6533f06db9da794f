"""The custom resources, as the tests apply them."""

import json
from typing import Any

from kubernetes.harness.namespace import Object, kubectl

ID = {"name": "id", "type": "int64"}
BODY = {"name": "body", "type": "string"}
PAUSED = "eddyline.dev/paused"


def resource(kind: str, name: str, spec: Object) -> Object:
    return {"apiVersion": "eddyline.dev/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec}


def cluster(name: str, /, **spec: Any) -> Object:
    return resource("EddylineCluster", name, spec)


def table(name: str, /, **spec: Any) -> Object:
    return resource("Table", name, {"cluster": "main", "columns": [ID, BODY], **spec})


def stream(name: str, /, **spec: Any) -> Object:
    return resource("Stream", name, {"type": "committed", **spec})


def rows(count: int, first: int = 0) -> list[Object]:
    """Rows for the default columns of `table`."""
    return [{"id": number, "body": f"row {number}"} for number in range(first, first + count)]


def environment(**flags: str) -> list[Object]:
    """A cluster's `env`, from flags of `eddyline serve`."""
    return [{"name": f"EDDYLINE_{flag.upper()}", "value": value} for flag, value in flags.items()]


def parse(yaml: str) -> list[Object]:
    """Parses YAML documents into objects. It has kubectl do the parsing, so that no YAML library is needed."""
    output = kubectl("patch", "--local", "--filename=-", "--type=merge", "--patch={}", "--output=json", stdin=yaml)
    objects = []
    while output := output.lstrip():
        item, end = json.JSONDecoder().raw_decode(output)
        objects.append(item)
        output = output[end:]
    return objects

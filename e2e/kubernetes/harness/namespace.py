"""A namespace, and kubectl in it."""

import base64
import json
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from harness.waiting import wait_until
from kubernetes.harness.surroundings import MANUAL_NAMESPACE, STEP_SECONDS, CommandError, cluster_command

T = TypeVar("T")
Object = dict[str, Any]

# Polls are spaced out because each starts a kubectl, which takes processor time from the pods.
PAUSE_BETWEEN_LOOKS_SECONDS = 0.3
LOG_LINES_IN_REPORT = 25
TEST_LABEL = "e2e.eddyline.dev/test"


def kubectl(*arguments: str, stdin: str = "") -> str:
    return cluster_command("kubectl", *arguments, stdin=stdin)


def eventually(look: Callable[[], T | None], what: str, timeout: float = STEP_SECONDS) -> T:
    """Works like `wait_until`, but pauses longer between polls, for a `look` that is costly to call."""

    def paced() -> T | None:
        if not (value := look()):
            time.sleep(PAUSE_BETWEEN_LOOKS_SECONDS)
        return value

    return wait_until(paced, what, timeout)


def name_of(item: Object) -> str:
    return str(item["metadata"]["name"])


def condition(item: Object, kind: str = "Ready") -> Object:
    """Returns the object's status condition of type `kind`, or `{}` if it is missing or describes an older spec."""
    status = item.get("status", {})
    if status.get("observedGeneration") != item["metadata"].get("generation"):
        return {}
    return next((found for found in status.get("conditions", []) if found["type"] == kind), {})


def is_serving(pod: Object) -> bool:
    states = {found["type"]: found["status"] for found in pod["status"].get("conditions", [])}
    return states.get("Ready") == "True" and "deletionTimestamp" not in pod["metadata"]


@dataclass(frozen=True)
class Namespace:
    """Runs kubectl in one namespace. A `reference` parameter names an object as KIND/NAME."""

    name: str

    def kubectl(self, *arguments: str, stdin: str = "") -> str:
        return kubectl(f"--namespace={self.name}", *arguments, stdin=stdin)

    def apply(self, *manifests: Object, dry_run: bool = False) -> None:
        flags = ["--dry-run=server"] if dry_run else []
        self.kubectl("apply", *flags, "--filename=-", stdin="\n".join(map(json.dumps, manifests)))

    def get(self, reference: str) -> Object:
        return dict(json.loads(self.kubectl("get", reference, "--output=json")))

    def all(self, kinds: str, *flags: str) -> list[Object]:
        return list(json.loads(self.kubectl("get", kinds, *flags, "--output=json"))["items"])

    def exists(self, reference: str) -> bool:
        return bool(self.kubectl("get", reference, "--ignore-not-found", "--output=name"))

    def patch(self, reference: str, change: Object) -> None:
        self.kubectl("patch", reference, "--type=merge", f"--patch={json.dumps(change)}")

    def accepts(self, reference: str, change: Object) -> bool:
        """Like `patch`, but returns whether the API server took the change."""
        with suppress(CommandError):
            self.patch(reference, change)
            return True
        return False

    def delete(self, *references: str) -> None:
        self.kubectl("delete", *references, f"--timeout={STEP_SECONDS}s")

    def put_secret(self, name: str, entries: Mapping[str, str]) -> None:
        self.apply({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": entries})

    def secret(self, name: str, key: str) -> str:
        return base64.b64decode(self.get(f"secret/{name}")["data"][key]).decode()

    def wait_for(self, reference: str, holds: Callable[[Object], object], what: str) -> Object:
        """Polls the object until `holds` is true of it, and returns it.

        A missing object or a `KeyError` counts as false.
        """
        last: Object = {}

        def look() -> Object | None:
            nonlocal last
            last = json.loads(self.kubectl("get", reference, "--ignore-not-found", "--output=json") or "{}")
            with suppress(KeyError):
                return last if last and holds(last) else None
            return None

        try:
            return eventually(look, f"{reference} {what}")
        except TimeoutError as error:
            error.add_note(f"its status: {json.dumps(last.get('status'))}")
            raise

    def wait_until_ready(self, reference: str) -> Object:
        return self.wait_for(reference, lambda item: condition(item)["status"] == "True", "to be ready")

    def wait_until_not_ready(self, reference: str, reason: str) -> str:
        """Waits until the object's Ready condition is false for this `reason`, and returns the condition's message."""

        def has_reason(item: Object) -> bool:
            return (condition(item)["status"], condition(item)["reason"]) == ("False", reason)

        return str(condition(self.wait_for(reference, has_reason, f"to report {reason}"))["message"])

    def events(self, about: str, reason: str) -> list[str]:
        selector = f"--field-selector=involvedObject.name={about},reason={reason}"
        return [event["message"] for event in self.all("events", selector)]

    def containers(self, selector: str) -> dict[str, list[tuple[str, int]]]:
        """Returns each pod's container ids and restart counts. They change whenever a pod is replaced or restarts."""
        return {
            name_of(pod): [
                (state["containerID"], state["restartCount"]) for state in pod["status"]["containerStatuses"]
            ]
            for pod in self.all("pods", f"--selector={selector}")
            if "deletionTimestamp" not in pod["metadata"]
        }

    def remove(self) -> None:
        """Returns once the namespace is gone."""
        self.delete(f"namespace/{self.name}")

    def report(self) -> Iterator[tuple[str, str]]:
        """Yields a title and a text for each section of a failure's report: resources, warnings and pod logs."""
        commands = [["get", "eddyline,deployments,pods"], ["events", "--types=Warning"]]
        for pod in self.all("pods"):
            commands.append(["logs", name_of(pod), f"--tail={LOG_LINES_IN_REPORT}"])
        for command in commands:
            with suppress(CommandError):
                yield f"{self.name}: {' '.join(command[:2])}", self.kubectl(*command)


def namespaces_of_tests() -> list[Namespace]:
    found = json.loads(kubectl("get", "namespaces", "--output=json"))["items"]
    labelled = [item for item in found if TEST_LABEL in item["metadata"]["labels"]]
    return [Namespace(name_of(item)) for item in found if item in labelled or name_of(item) == MANUAL_NAMESPACE]


@contextmanager
def new_namespace(prefix: str) -> Iterator[Namespace]:
    """Yields a new namespace, which refuses any pod that breaks the restricted Pod Security Standard."""
    namespace = Namespace(f"{prefix}-{secrets.token_hex(2)}")
    labels = {TEST_LABEL: "true", "pod-security.kubernetes.io/enforce": "restricted"}
    namespace.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace.name, "labels": labels}})
    try:
        yield namespace
    finally:
        kubectl("delete", "namespace", namespace.name, "--ignore-not-found", "--wait=false")

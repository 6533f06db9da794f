"""Reads the settings that `e2e/kubernetes/run` passes to the tests, and runs kubectl and helm."""

import os
import subprocess
from pathlib import Path

from harness.environment import child_environment
from harness.services import program

REPOSITORY = Path(__file__).resolve().parents[3]
CHART = REPOSITORY / "charts" / "eddyline"
EXAMPLES = REPOSITORY / "crds" / "examples"
MANUAL_NAMESPACE = "eddyline"
# Only a failing test waits this long. A step may pull an image and start several unoptimized binaries on two cores.
STEP_SECONDS = 120


def given(name: str) -> str:
    variable = f"EDDYLINE_E2E_{name}"
    assert variable in os.environ, f"{variable} is not set; see e2e/kubernetes/run"
    return os.environ[variable]


class CommandError(Exception):
    pass


def cluster_command(name: str, *arguments: str, stdin: str = "") -> str:
    """Runs kubectl or helm, never with the user's default kubeconfig, and returns its output."""
    command = [program(name), f"--kubeconfig={given('KUBECONFIG')}", *arguments]
    done = subprocess.run(
        command, input=stdin, capture_output=True, text=True, env=child_environment(), timeout=2 * STEP_SECONDS
    )
    if done.returncode != 0:
        raise CommandError(f"{name} {' '.join(arguments)}:\n{done.stdout}{done.stderr}")
    return done.stdout

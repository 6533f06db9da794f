"""Runs the manual's Kubernetes examples, as a reader with kubectl, Helm and a cluster would."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from harness.manual import Block, Terminal, filled_in, find
from harness.services import program
from kubernetes.harness.namespace import kubectl
from kubernetes.harness.surroundings import given

# This is longer than the timeouts in the manual's commands, so that their more helpful errors come first.
COMMAND_SECONDS = 360
# `kubectl port-forward` prints this once it has bound the IPv4 address that the examples use. That it keeps running
# proves nothing, because it also does so after binding only the IPv6 address.
FORWARDING = "Forwarding from 127.0.0.1:8740"


class Administrator(Terminal):
    def __init__(self, directory: Path) -> None:
        programs = {"eddyline": os.environ["EDDYLINE_BINARY"], "helm": program("helm"), "kubectl": program("kubectl")}
        super().__init__(directory, programs, COMMAND_SECONDS)
        # The examples get a copy of the kubeconfig, because they change its context.
        kubeconfig = directory / "kubeconfig"
        kubeconfig.touch(mode=0o600)
        kubeconfig.write_text(kubectl("config", "view", "--minify", "--flatten"))
        self.variables["KUBECONFIG"] = str(kubeconfig)

    def follow(self, blocks: list[Block], values: Mapping[str, str]) -> str:
        """Fills `values` into the blocks, saves the YAML blocks as files, and runs the shell blocks.

        Returns the output.
        """
        texts = filled_in("\0".join(block.text for block in blocks), {**values, **_other_image()}).split("\0")
        output = ""
        for block, text in zip(blocks, texts, strict=True):
            if block.language == "yaml":
                name = re.match(r"# (\w+\.yaml)\n", text)
                assert name, f"{block} must begin with its file's name"
                (self.work / name[1]).write_text(text)
            else:
                assert block.language == "sh", block
                output += self.shell(text)
        return output

    def command(self, command: str, shown: str | None) -> str:
        if not command.endswith("&"):
            return super().command(command, shown)
        self.start(command.removesuffix("&"), FORWARDING)
        return ""


def _other_image() -> dict[str, str]:
    """Returns the substitution that makes the examples use the image under test.

    It is empty on the throwaway cluster, where that image already has the name that the manual uses.
    """
    documented = find(("kubernetes.md", "docker push")).text.split()[-1]
    if given("IMAGE") == documented:
        return {}
    repository, _, tag = given("IMAGE").rpartition(":")
    return {f"image.repository={documented.rpartition(':')[0]}": f"image.repository={repository},image.tag={tag}"}

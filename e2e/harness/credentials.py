"""Keys, tokens and certificates, made anew for each test."""

import base64
import json
import secrets
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.services import program


def write_key(directory: Path, name: str) -> bytes:
    key = secrets.token_bytes(32)
    directory.mkdir(exist_ok=True)
    (directory / name).write_bytes(base64.b64encode(key) + b"\n")
    return key


def token_of(name: str) -> str:
    return f"token-of-{name}-for-one-test-only"


def write_tokens(path: Path, grants: Mapping[str, Mapping[str, Any]]) -> None:
    """Writes a tokens file as JSON, which is valid YAML. The write is atomic, because running nodes reload the file."""
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps([{"name": name, "token": token_of(name), **grant} for name, grant in grants.items()]))
    draft.replace(path)


@dataclass(frozen=True)
class Certificate:
    authority: Path
    chain: Path
    key: Path


def issue_certificate(directory: Path) -> Certificate:
    """A certificate for 127.0.0.1 from an authority of its own."""
    directory.mkdir()

    def issue(name: str, extensions: list[str], *signer: str) -> None:
        command = [program("openssl"), "req", "-x509", "-config", "/dev/null", "-days", "1", "-subj", f"/CN={name}"]
        command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc"]
        command += ["-keyout", f"{name}.key", "-out", f"{name}.pem", *signer]
        command += [word for extension in extensions for word in ("-addext", extension)]
        subprocess.run(command, cwd=directory, check=True, capture_output=True)

    issue("authority", ["basicConstraints=critical,CA:TRUE", "keyUsage=critical,keyCertSign"])
    signer = ["-CA", "authority.pem", "-CAkey", "authority.key"]
    issue("node", ["basicConstraints=critical,CA:FALSE", "subjectAltName=IP:127.0.0.1"], *signer)
    return Certificate(directory / "authority.pem", directory / "node.pem", directory / "node.key")

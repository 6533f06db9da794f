"""The environment of child processes."""

import os
from collections.abc import Mapping

# Child processes do not inherit variables with these prefixes.
# A developer's own values could point a child at a real catalog or bucket.
FOREIGN_PREFIXES = ("EDDYLINE_", "AWS_", "AZURE_", "GOOGLE_", "MINIO_", "PG", "RUST_LOG")


def child_environment(additions: Mapping[str, str] | None = None) -> dict[str, str]:
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(FOREIGN_PREFIXES) and not name.lower().endswith("_proxy")
    }
    return inherited | dict(additions or {})

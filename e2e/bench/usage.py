"""What a running node costs: its start, its memory and its processor time."""

import json
import os
import time
from datetime import datetime
from pathlib import Path

from harness.node import Node


def start_seconds(node: Node) -> float:
    """Starts and stops the node, and returns how long it took to begin listening.

    The time comes from the node's log, because `Node.start` only polls and would overstate it.
    """
    began = time.time()
    with node:
        events = (json.loads(line) for line in node.log().split("\n")[:-1] if line.startswith("{"))
        listening = next(event for event in events if event.get("message") == "listening")
        node.terminate()
    return datetime.fromisoformat(listening["timestamp"]).timestamp() - began


def resident_bytes(node: Node) -> int:
    return int(Path(f"/proc/{node.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def processor_seconds(node: Node) -> float:
    """Returns the processor time that all threads of the node have used, in user and kernel mode."""
    # `fields` starts at the third field of `stat`. The second is the program's name in brackets, and may hold spaces.
    fields = Path(f"/proc/{node.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

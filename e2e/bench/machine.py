"""What Linux says about the hardware and about a process."""

import os
import platform
from pathlib import Path


def peak_resident_bytes(pid: int) -> int:
    return _bytes(_fields(f"/proc/{pid}/status")["VmHWM"])


def hardware() -> str:
    # ARM kernels give no model name.
    processor = _fields("/proc/cpuinfo").get("model name", platform.machine())
    cores = len(os.sched_getaffinity(0))
    memory_gib = _bytes(_fields("/proc/meminfo")["MemTotal"]) / 2**30
    return f"{cores} cores of {processor}, {memory_gib:.0f} GiB of memory, Linux {platform.release()}"


def _fields(path: str) -> dict[str, str]:
    lines = (line.partition(":") for line in Path(path).read_text().splitlines())
    return {name.strip(): value.strip() for name, _, value in lines}


def _bytes(field: str) -> int:
    return int(field.removesuffix(" kB")) * 1_024


def forget_peak(pid: int) -> None:
    """Lowers the process's peak resident memory to what it has now."""
    Path(f"/proc/{pid}/clear_refs").write_text("5")

"""Waiting for a condition, with a bound."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

# Only a failing test waits this long.
# The timeout is generous because an unoptimized binary may share two cores with six other processes.
TIMEOUT_SECONDS = 60.0


def wait_until(condition: Callable[[], T | None], what: str, timeout: float = TIMEOUT_SECONDS) -> T:
    """Returns the first true value of `condition`. `what` completes the sentence "waited for ..."."""
    deadline = time.monotonic() + timeout
    pause = 0.01
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:g} s for {what}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.2)
    return value

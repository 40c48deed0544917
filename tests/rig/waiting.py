"""Waiting on conditions."""

import os
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

# An emulated machine stretches the timeout by this factor.
SLOWDOWN = float(os.environ.get("GPUPOWER_SLOWDOWN", "1"))
# Generous, because it only decides how soon a broken test fails on a busy machine.
TIMEOUT_S = 60.0 * SLOWDOWN


def wait_until(condition: Callable[[], T | None], what: str, timeout_s: float = TIMEOUT_S) -> T:
    """Polls until `condition` gives something true, and returns that."""
    deadline = time.monotonic() + timeout_s
    pause_s = 0.005
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout_s:g} s for {what}")
        time.sleep(pause_s)
        pause_s = min(pause_s * 1.5, 0.1)
    return result

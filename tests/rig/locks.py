"""Holding the locks that the product and the simulated NVML take on files."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def locked(path: Path, how: int = fcntl.LOCK_EX) -> Iterator[None]:
    with path.open("a") as file:
        fcntl.flock(file, how)
        try:
            yield
        finally:
            # Closing would not be enough, if a child has inherited the file.
            fcntl.flock(file, fcntl.LOCK_UN)

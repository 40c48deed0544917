"""A command meter whose reading a test sets."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rig.cluster import Cluster


def with_meter(setup: dict[str, Any], domain: str, reading: object = "") -> dict[str, Any]:
    """The fields of a `Setup`, with a meter that prints `reading` until a `Meter` changes that."""
    section = f'\n[meters.{domain}]\ncommand = ["cat", "/etc/gpupower/meter-{domain}"]\n'
    return {
        **setup,
        "gpupower_toml": setup.get("gpupower_toml", "") + section,
        "etc": {**setup.get("etc", {}), f"gpupower/meter-{domain}": f"{reading}\n"},
    }


class Meter:
    """The meter that `with_meter` has put on a domain."""

    def __init__(self, cluster: Cluster, domain: str) -> None:
        self._cluster = cluster
        self._file = cluster.etc / f"gpupower/meter-{domain}"
        # All that the domain carries beside its GPUs, while the meter is `following`.
        self.other_w = 0.0

    def set(self, reading: object) -> None:
        """From now on the command prints this: watts, or anything else."""
        new = self._file.with_suffix(".new")
        new.write_text(f"{reading}\n")
        new.replace(self._file)

    @contextmanager
    def following(self, other_w: float, nodes: Sequence[str] | None = None) -> Iterator[None]:
        """Reads as a real meter does: the true draw of the nodes' GPUs, plus `other_w`."""
        self.other_w = other_w
        done = threading.Event()

        def follow() -> None:
            while not done.wait(0.1):
                self._measure(nodes)

        self._measure(nodes)
        thread = threading.Thread(target=follow)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _measure(self, nodes: Sequence[str] | None) -> None:
        gpus = [gpu for node in nodes or self._cluster.nodes for gpu in self._cluster.gpus.on(node)]
        self.set(round(self.other_w + sum(gpu.draw_w for gpu in gpus)))

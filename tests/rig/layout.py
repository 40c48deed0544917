"""The hardware of a test's cluster."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Model = Literal["A100", "H100", "B200", "L40S", "H100NVL", "T4", "P2000", "P400", "GH200", "GB200"]


@dataclass(frozen=True)
class Gpu:
    model: Model = "B200"
    # By default the NVML index plus one, wrapping around, so that mixing the two up shows.
    minor: int | None = None
    # MIG profiles such as "3g.40gb". Slice i is GPU instance i + 1.
    slices: Sequence[str] = ()
    persistence: bool = False
    # A limit that the site has set, which turns persistence mode on to keep it.
    limit_w: float | None = None


@dataclass(frozen=True)
class Node:
    name: str
    # In NVML's order.
    gpus: Sequence[Gpu] = (Gpu(),) * 4
    # The node's Gres= in slurm.conf. By default its GPUs, typed by model.
    gres: str | None = None
    driver: str = "595.71.05"

    def minors(self) -> list[int]:
        return [
            (index + 1) % len(self.gpus) if gpu.minor is None else gpu.minor
            for index, gpu in enumerate(self.gpus)
        ]

    def minors_by_type(self) -> dict[str, list[int]]:
        by_type: dict[str, list[int]] = {}
        for minor, gpu in sorted(zip(self.minors(), self.gpus, strict=True), key=lambda it: it[0]):
            by_type.setdefault(gpu.model.lower(), []).append(minor)
        return by_type


def uniform_nodes(count: int, gpus: int = 4, model: Model = "B200") -> list[Node]:
    """Equal nodes named n1, n2 and so on."""
    return [Node(f"n{number}", [Gpu(model)] * gpus) for number in range(1, count + 1)]

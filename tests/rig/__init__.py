"""A private real Slurm cluster with simulated GPUs. tests/README.md is the manual."""

from rig.cluster import Cluster
from rig.gpus import Event, Fault, Gpus, GpuState, InUse, Library, Timing
from rig.hooks import Gate, Hook
from rig.layout import Gpu, Node, uniform_nodes
from rig.paths import EXAMPLES
from rig.setup import Setup
from rig.waiting import wait_until

__all__ = [
    "EXAMPLES",
    "Cluster",
    "Event",
    "Fault",
    "Gate",
    "Gpu",
    "GpuState",
    "Gpus",
    "Hook",
    "InUse",
    "Library",
    "Node",
    "Setup",
    "Timing",
    "uniform_nodes",
    "wait_until",
]

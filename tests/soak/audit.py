"""What the campaign has left behind. Each function lists its faults."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache

from rig import Cluster
from rig.replay import Wiring, overloads


@dataclass(frozen=True)
class Stay:
    """A job on one of its nodes, as its own tasks saw it."""

    job: int
    node: str
    gpus: int


def raises_over_a_limit(cluster: Cluster, topology: str) -> list[str]:
    return [str(overload) for overload in overloads(cluster.gpus.events(), topology)]


def unrecorded(cluster: Cluster, stays: Collection[Stay]) -> list[Stay]:
    """The stays without an ended run that has their node, and every GPU that Slurm named."""
    recorded: dict[tuple[int, str], set[str]] = {}
    runs = cluster.gpupower("jobs", f"--limit={10 * len(stays)}")["jobs"]
    for run in (run for run in runs if run["state"] == "ended"):
        for node in _hosts(cluster, run["nodes"] or ""):
            uuids = recorded.setdefault((run["job_id"], node), set())
            uuids.update(gpu["uuid"] for gpu in run["gpus"] if gpu["node"] == node)

    def is_recorded(stay: Stay) -> bool:
        uuids = recorded.get((stay.job, stay.node))
        return uuids is not None and len(uuids) >= stay.gpus

    return [stay for stay in stays if not is_recorded(stay)]


@cache
def _hosts(cluster: Cluster, hostlist: str) -> list[str]:
    return cluster.run("scontrol", "show", "hostnames", hostlist).stdout.split() if hostlist else []


def leaked_groups(cluster: Cluster) -> list[str]:
    return [it["group_name"] for it in cluster.gpupower("rg", "list")["resource_groups"]]


def unreleased_gpus(cluster: Cluster, topology: str, budget_w: int) -> list[str]:
    """Inside the budget a free GPU is within a tenth of its share, and outside it is as found."""
    inside = {node for node in cluster.nodes if Wiring(topology).above(node)}
    gpus = [gpu for gpu in cluster.gpus.all() if gpu.node in inside]
    spare_w = budget_w - sum(gpu.min_w for gpu in gpus)
    part = spare_w / sum(gpu.default_w - gpu.min_w for gpu in gpus)
    return [
        *cluster.gpus.changes(["requested_profiles", "ceiling_mhz"]),
        *(
            change
            for change in cluster.gpus.changes(["limit_w", "persistence"])
            if change.split()[0] not in inside
        ),
        *(
            f"{gpu.node} GPU {gpu.index} idles at {gpu.limit_w} W"
            for gpu in gpus
            if abs(gpu.limit_w / (gpu.min_w + part * (gpu.default_w - gpu.min_w)) - 1) > 0.1
        ),
    ]


def gpus_not_as_found(cluster: Cluster) -> list[str]:
    return cluster.gpus.changes(["limit_w", "persistence", "requested_profiles"])


def drained_nodes(cluster: Cluster) -> list[str]:
    now = cluster.run("sinfo", "-hN", "-t", "drain,fail,down", "-o", "%N: %E").stdout.splitlines()
    return now + re.findall(r".*\bDRAIN\b.*", cluster.logs()["slurmctld.log"])


def imagined_restores(cluster: Cluster) -> list[str]:
    """The campaign restores no backup."""
    logs = cluster.logs()
    lines = re.findall(
        r".*comes from a backup.*", logs["gpupowerd.log"] + logs.get("standbyd.log", "")
    )
    # A move to MariaDB loads one, before any fault.
    return lines[1:] if "standbyd.log" in logs else lines

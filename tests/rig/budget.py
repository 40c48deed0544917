"""A cluster under a power budget, and the checks that its tests share."""

import json
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from rig.cluster import Cluster, Result
from rig.layout import uniform_nodes
from rig.replay import overloads
from rig.waiting import wait_until

IDLE_W = 200
URGENT = "--partition=urgent"
PRIORITIES = """
[priority]
default = 10
[priority.partition]
urgent = 0
[priority.account]
vip = 5
"""


def one_rack(limit_w: int, nodes: str = "n[1-2]", more: str = "") -> str:
    """Each node has a base load of 100 W."""
    return f"""
[[domain]]
name = "rack"
limit = "{limit_w}W"
[[nodes]]
names = "{nodes}"
parents = ["rack"]
base_load = "100W"
{more}
"""


# Two nodes of two B200 (200 to 1000 W, floor 500 W) share 3200 W: one job at its target
# leaves the other 600 W a GPU, and equals get 800 W.
TIGHT_RACK = one_rack(3400)


def budget_setup(
    topology: str = TIGHT_RACK,
    server: str = "",
    idle_w: int | None = IDLE_W,
    interval: str = "1s",
    **more: object,
) -> dict[str, Any]:
    """The fields of a `Setup`. `server` holds more keys of that table.

    With a fixed `idle_w`, no test has to wait for idle GPUs to be evened out. `None` is the
    product's default, which gives them the spare watts.
    """
    policy = "" if idle_w is None else f"[policy]\nidle_limit = {idle_w}\n"
    agent = f'[agent]\ninterval = "{interval}"\n'
    return {
        "nodes": uniform_nodes(2, gpus=2),
        "topology": topology,
        "agents": True,
        "slurm_conf": "PartitionName=urgent Nodes=ALL MaxTime=INFINITE State=UP",
        "gpupower_toml": f"{policy}[server]\n{server}\n{agent}{PRIORITIES}",
        **more,
    }


class Budget:
    """Where agents run, it begins once every GPU has come to rest at `idle_w`.

    Raises are judged by `topology`, for a budget that has no file.
    """

    def __init__(
        self,
        cluster: Cluster,
        idle_w: int = IDLE_W,
        topology: str | None = None,
        is_healthy: bool = True,
    ) -> None:
        self.cluster = cluster
        self.topology = topology or str(cluster.setup.topology)
        self._judged = 0
        if cluster.setup.agents:
            self.settles(**dict.fromkeys(cluster.nodes, idle_w))
            reported = len(cluster.nodes)
            self.wait_status(lambda it: it["nodes"] >= reported and not it["silent"], "the agents")
            if is_healthy:
                self.wait_status(lambda status: status["healthy"], "a healthy cluster")

    def start_job(self, node: str, *options: str) -> int:
        """A job on all of a node's GPUs."""
        gpus = len(self.cluster.gpus.on(node))
        return self.cluster.start_job(f"--nodelist={node}", f"--gres=gpu:{gpus}", *options)

    def limits(self, node: str) -> list[float]:
        return [gpu.limit_w for gpu in self.cluster.gpus.on(node)]

    def has(self, **expected: float | Sequence[float]) -> None:
        """These nodes' GPUs are at these limits now, and no raise so far has broken a limit."""
        self.check_raises()
        assert not (differences := self._differences(expected)), differences

    def settles(self, **expected: float | Sequence[float]) -> None:
        with suppress(TimeoutError):
            wait_until(lambda: not self._differences(expected), "the limits to settle", 30)
        self.has(**expected)

    def _differences(self, expected: Mapping[str, float | Sequence[float]]) -> list[str]:
        differences = []
        for node, watts in expected.items():
            limits = self.limits(node)
            if limits != (list(watts) if isinstance(watts, Sequence) else [watts] * len(limits)):
                differences.append(f"{node} is at {limits}, not {watts}")
        return differences

    def check_raises(self) -> None:
        events = self.cluster.gpus.events()
        found = overloads(events, self.topology, since=self._judged)
        assert not found, f"raises over a limit: {found}"
        self._judged = len(events)

    def excuse_raises(self) -> None:
        """For after a restore, which lifts GPUs whatever the budget says."""
        self._judged = len(self.cluster.gpus.events())

    def reason(self, job: int) -> str:
        """Why the job's first GPU has the limit that it has now."""
        return str(self.do(f"job {job} --timeline")["gpus"][0]["timeline"][-1]["reason"])

    def attempt(self, line: str, user: str = "root") -> Result:
        return self.cluster.run("gpupower", *shlex.split(line), user=user, check=False)

    def do(self, line: str) -> Any:  # noqa: ANN401
        """The JSON of a `gpupower` command that must succeed."""
        return self.cluster.gpupower(*shlex.split(line))

    def refused(self, line: str, user: str = "root") -> str:
        """What a `gpupower` command that must exit with 1 prints."""
        result = self.attempt(line, user)
        assert result.returncode == 1, f"`{line}` gave {result}"
        return result.stdout + result.stderr

    def status(self) -> Any:  # noqa: ANN401
        return json.loads(self.attempt("status --json").stdout)

    def wait_status(self, condition: Callable[[Any], object], what: str) -> Any:  # noqa: ANN401
        return wait_until(lambda: status if condition(status := self.status()) else None, what)

    def timeline(self, job: int) -> list[tuple[int, str]]:
        """Each limit that the job's first GPU ran under, with its first reason."""
        periods = self.do(f"job {job} --timeline")["gpus"][0]["timeline"]
        runs = groupby(periods, key=lambda period: period["limit_w"])
        return [(limit, next(alike)["reason"]) for limit, alike in runs]

    def groups(self) -> dict[str, Any]:
        return {it["group_name"]: it for it in self.do("rg list")["resource_groups"]}

    def group(self, name: str, entities: str, options: str = "") -> None:
        """Makes an inactive group."""
        self.do(f"rg create --resource-group {name} {options}")
        self.do(f"rg add --resource-group {name} --entities {entities}")

    def activate(self, name: str, entities: str, options: str = "") -> None:
        self.group(name, entities, options)
        self.do(f"rg activate --resource-group {name}")

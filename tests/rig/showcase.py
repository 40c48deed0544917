"""A small busy site, for looking at the web page."""

import math
import shlex
import time
from dataclasses import dataclass

from rig.budget import URGENT, budget_setup
from rig.cluster import Cluster
from rig.layout import Gpu, Model, Node
from rig.setup import Setup
from rig.waiting import wait_until

TOPOLOGY = """
[[domain]]
name = "row1"
limit = "13kW"
[[domain]]
name = "rack1"
limit = "7.5kW"
parents = ["row1"]
[[domain]]
name = "rack2"
limit = "7kW"
parents = ["row1"]
[[nodes]]
names = "n[1-2]"
parents = ["rack1"]
base_load = "400W"
[[nodes]]
names = "n[3-4]"
parents = ["rack2"]
base_load = "400W"
"""
MODELS: dict[str, Model] = {"n1": "B200", "n2": "B200", "n3": "B200", "n4": "H100"}
NODES = [Node(name, [Gpu(model, minor) for minor in range(4)]) for name, model in MODELS.items()]
COMMANDS = """
pool create research --budget 6kW --default-profile max-q --allow-profiles max-q,llm-training,hpc
pool bindings add research physics,chemistry,vision
pool create serving --default-bundle MaxLPS --budget 5kW --nodes n[2-3]
resource-group create --resource-group lab --external-id 1
"""


@dataclass(frozen=True)
class Load:
    """A node's jobs, one after another. Each GPU's demand swings between two levels."""

    node: str
    user: str
    options: str
    demand_w: tuple[int, int]


LOADS = [
    Load("n1", "alice", "-J pretrain-70b --gpu-power-profile=max-p,llm-training", (860, 1000)),
    Load("n2", "bob", f"-J finetune {URGENT} --gpu-power-profile=max-q-training", (700, 900)),
    Load("n3", "bob", "-J chat-serving --gpu-power-pool=serving", (330, 760)),
]
# A node without a job waits this long for its next.
PAUSE_S = 25
SHORT_JOB_S = 70


def showcase_setup() -> Setup:
    return Setup(**budget_setup(TOPOLOGY, nodes=NODES))


class Showcase:
    """Keeps jobs running and the simulated demand moving, as long as `step` is called."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self._began = time.monotonic()
        self._next_job = dict.fromkeys(LOADS, self._began)
        self._set_demand("n4", 0)
        wait_until(lambda: len(cluster.gpupower("gpus")["gpus"]) == 16, "the agents to report")
        for line in COMMANDS.strip().splitlines():
            cluster.gpupower(*shlex.split(line))

    def step(self) -> None:
        now = time.monotonic()
        queue = self.cluster.run("squeue", "-h", "-o", "%n").stdout.split()
        for number, load in enumerate(LOADS):
            low, high = load.demand_w
            swing = (1 + math.sin((now - self._began) / (7 + 4 * number))) / 2
            is_busy = load.node in queue
            self._set_demand(load.node, round(low + (high - low) * swing) if is_busy else 0)
            if is_busy:
                self._next_job[load] = now + PAUSE_S
            elif now >= self._next_job[load]:
                options = [f"--nodelist={load.node}", "--gres=gpu:4", *shlex.split(load.options)]
                seconds = SHORT_JOB_S if URGENT in options else 3600
                self.cluster.sbatch(*options, script=f"sleep {seconds}", user=load.user)

    def _set_demand(self, node: str, watts: int) -> None:
        for index in range(4):
            self.cluster.gpus.set(node, index, demand_w=watts)

"""A large site: the real gpupowerd under the simulated agents of tests/fleet."""

import json
import resource
import shutil
from pathlib import Path

from rig.cluster import Cluster
from rig.layout import Node
from rig.paths import BINARIES, FIRST_RELEASE, built
from rig.sandbox import Process
from rig.setup import Setup
from rig.waiting import wait_until

NODES_PER_RACK = 10
RACKS_PER_ROW = 25
BASE_W = 1000
# A node can draw 9 kW, so each admission takes watts from the other jobs in its rack.
SHARE_PER_NODE_W = 7650
FLEET_SOCKET = "/run/munge/fleet.socket"

# Slurm has never heard of the fleet's jobs, so the server must not ask it.
SERVER_TOML = """
[slurm]
bin_dir = "/nonexistent"
[priority.partition]
urgent = 0
high = 1
middle = 2
low = 3
"""
STEERING_TOML = '[policy]\ndefault_bundle = "MaxLPS"\n'
# With the default interval, 0.1.0 needs more than two cores for the reports of 12,500 agents.
SLOW_AGENT_TOML = '[agent]\ninterval = "30s"\n'
SLOW_SERVER_TOML = '[server]\nsilent_after = "2m"\nlower_deadline = "20s"\n'
FLEET_TOML = f'[server]\nurl = "http://127.0.0.1:6840"\n[munge]\nsocket = "{FLEET_SOCKET}"\n'


def topology(racks: int) -> str:
    def domain(name: str, racks: int, parents: list[str]) -> str:
        limit = racks * NODES_PER_RACK * SHARE_PER_NODE_W
        return f'[[domain]]\nname = "{name}"\nlimit = {limit}\nparents = {json.dumps(parents)}\n'

    text = domain("site", racks, [])
    for rack in range(racks):
        row, first = f"row{rack // RACKS_PER_ROW}", rack * NODES_PER_RACK
        if rack % RACKS_PER_ROW == 0:
            text += domain(row, RACKS_PER_ROW, ["site"])
        text += domain(f"rack{rack}", 1, [row])
        text += f'[[nodes]]\nnames = "node[{first:05}-{first + NODES_PER_RACK - 1:05}]"\n'
        text += f'parents = ["rack{rack}"]\nbase_load = {BASE_W}\nmax_load = "9kW"\n'
    return text


def fleet_setup(racks: int, binaries: Path = BINARIES) -> Setup:
    """Also lets this process and its children open a connection for every agent."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = racks * NODES_PER_RACK * 1.3
    assert most_files > needed, f"a process may open only {most_files} files: raise ulimit -Hn"
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    is_first_release = binaries == FIRST_RELEASE
    common = SLOW_AGENT_TOML if is_first_release else STEERING_TOML
    return Setup(
        nodes=[Node("n1", [])],
        topology=topology(racks),
        gpupower_toml=SERVER_TOML + common + (SLOW_SERVER_TOML if is_first_release else ""),
        etc={"gpupower/fleet.toml": FLEET_TOML + common},
        binaries=binaries,
    )


def start_fleet(cluster: Cluster, *options: str) -> tuple[Process, Process]:
    """Returns the fleet, and its own munged."""
    files = [f"--{kind}-file=/run/munge/fleet.{kind}" for kind in ("pid", "seed")]
    munged = cluster.spawn("munged", "--foreground", "--force", f"--socket={FLEET_SOCKET}", *files)
    wait_until(cluster.sandbox.path(FLEET_SOCKET).exists, "the fleet's munged")
    shutil.copy(built("gpupower-fleet", cluster.setup.binaries), cluster.folder / "bin")
    return cluster.spawn("gpupower-fleet", "--config=/etc/gpupower/fleet.toml", *options), munged

"""A large site: the real gpupowerd under the simulated agents of tests/fleet."""

import json
import resource
import shutil
import tomllib
from pathlib import Path

import tomli_w

from rig.cluster import SERVER_PORT, Cluster
from rig.layout import Node
from rig.paths import BINARIES, built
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
FLEET_TOML = f'[munge]\nsocket = "{FLEET_SOCKET}"\n'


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


def fleet_setup(racks: int, binaries: Path = BINARIES, settings: str = STEERING_TOML) -> Setup:
    """Also lets this process and its children open a connection for every agent."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = racks * NODES_PER_RACK * 1.3
    assert most_files > needed, f"a process may open only {most_files} files: raise ulimit -Hn"
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    fleet = tomllib.loads(FLEET_TOML + settings)
    fleet.setdefault("server", {})["url"] = f"http://127.0.0.1:{SERVER_PORT}"
    return Setup(
        nodes=[Node("n1", [])],
        topology=topology(racks),
        gpupower_toml=SERVER_TOML + settings,
        etc={"gpupower/fleet.toml": tomli_w.dumps(fleet)},
        binaries=binaries,
    )


def start_fleet(cluster: Cluster, *options: str) -> tuple[Process, Process]:
    """Returns the fleet, and its own munged."""
    files = [f"--{kind}-file=/run/munge/fleet.{kind}" for kind in ("pid", "seed")]
    munged = cluster.spawn("munged", "--foreground", "--force", f"--socket={FLEET_SOCKET}", *files)
    wait_until(cluster.sandbox.path(FLEET_SOCKET).exists, "the fleet's munged")
    shutil.copy(built("gpupower-fleet", cluster.setup.binaries), cluster.folder / "bin")
    return cluster.spawn("gpupower-fleet", "--config=/etc/gpupower/fleet.toml", *options), munged

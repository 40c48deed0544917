"""gpupowerd under a fleet of agents on loopback, in a private namespace.

The server, its SQLite database, HTTP and MUNGE are real. The agents and their GPUs are simulated by
tests/fleet, which shares this machine's cores and has a munged of its own. Slurm takes no part.
"""

import argparse
import json
import os
import resource
import shutil
from pathlib import Path
from typing import Any

from rig import Cluster, Setup, uniform_nodes, wait_until
from rig.measure import verdict
from rig.paths import built
from rig.sandbox import Process

NODES_PER_RACK = 10
RACKS_PER_ROW = 25
BASE_W = 1000
# A node can draw 9 kW, so each admission takes watts from the other jobs in its rack.
SHARE_PER_NODE_W = 7650
CALLERS = 8
FLEET_SOCKET = "/run/munge/fleet.socket"

# At the default of 5 s, the reports of 12,500 agents alone need more than two cores.
AGENT_TOML = '[agent]\ninterval = "30s"\n'
# Slurm has never heard of the fleet's jobs, so the server must not ask it.
SERVER_TOML = f"""{AGENT_TOML}
[server]
silent_after = "2m"
lower_deadline = "20s"
[slurm]
bin_dir = "/nonexistent"
[priority.partition]
high = 0
middle = 1
low = 2
"""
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


def cpu_seconds(process: Process) -> float:
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def peak_megabytes(process: Process) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def run_fleet(cluster: Cluster) -> dict[str, Any]:
    """Prints each phase's cost as it ends, and returns the figures by phase."""
    files = [f"--{kind}-file=/run/munge/fleet.{kind}" for kind in ("pid", "seed")]
    munged = cluster.spawn("munged", "--foreground", "--force", f"--socket={FLEET_SOCKET}", *files)
    wait_until(cluster.sandbox.path(FLEET_SOCKET).exists, "the fleet's munged")
    shutil.copy(built("gpupower-fleet"), cluster.folder / "bin")
    options = ["--config=/etc/gpupower/fleet.toml", "--cut=site", f"--callers={CALLERS}"]
    fleet = cluster.spawn("gpupower-fleet", *options)
    assert fleet.stdout
    assert fleet.stderr

    processes = [cluster.server.process, cluster.munged.process, fleet, munged]
    spent = [0.0] * len(processes)
    print(f"\n{'':<41}CPU seconds")
    print("PHASE    SECONDS    SYNCS   FAILED   SERVER   MUNGED    FLEET   MUNGED")
    phases = {}
    for line in fleet.stdout:
        phase = json.loads(line)
        phases[phase["phase"]] = phase
        before, spent = spent, [cpu_seconds(process) for process in processes]
        costs = "".join(f"{now - then:9.1f}" for then, now in zip(before, spent, strict=True))
        print(
            f"{phase['phase']:<7}{phase['seconds']:9.1f}{phase['syncs']:9}"
            f"{phase['failed_syncs']:9}{costs}",
            flush=True,
        )
    assert fleet.wait() == 0, fleet.stderr.read()
    return phases


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=12_500, help="agents of 8 GPUs, in tens")
    racks = max(parser.parse_args().nodes // NODES_PER_RACK, 1)
    nodes = racks * NODES_PER_RACK
    print(f"{__doc__}\n{nodes} agents of 8 GPUs, on {os.cpu_count()} cores")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    assert most_files > nodes * 1.3, f"a process may open only {most_files} files: raise ulimit -Hn"
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    setup = Setup(
        nodes=uniform_nodes(1),
        topology=topology(racks),
        gpupower_toml=SERVER_TOML,
        etc={"gpupower/fleet.toml": FLEET_TOML + AGENT_TOML},
    )
    with Cluster(setup) as cluster:
        phases = run_fleet(cluster)
        memory = peak_megabytes(cluster.server.process)

    admit, cut = phases["admit"], phases["cut"]
    rate = admit["admitted"] / admit["seconds"]
    print(
        f"\n{admit['admitted']} one-node jobs admitted, {CALLERS} at a time, each with its Prolog"
    )
    print(f"  admissions a second   {rate:8.0f}, {'at' if rate >= 500 else 'UNDER'} the aim of 500")
    print(f"  median admission, ms  {admit['p50_ms']:8.1f}")
    print(f"  p99 admission, ms     {admit['p99_ms']:8.1f}, {verdict(admit['p99_ms'], 20)}")
    print(f"  server's peak, MB     {memory:8.0f}, {verdict(memory, 500)}")
    print(f"  25% cut confirmed, s  {cut['seconds']:8.2f}, {verdict(cut['seconds'], 5)}")
    print(f"  nodes late for the cut{cut['late_nodes']:8}")

    # The figures count only if the work was done.
    assert phases["start"]["settled"], "the fleet never settled after its start"
    assert phases["settle"]["settled"], "the fleet never settled after the admissions"
    assert cut["confirmed"], "the server never confirmed the cut"
    room_w = nodes * (SHARE_PER_NODE_W * 0.75 - BASE_W)
    assert cut["gpus_after_w"] <= room_w < cut["gpus_before_w"], cut


if __name__ == "__main__":
    main()

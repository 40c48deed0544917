"""gpupowerd under a fleet of agents on loopback, in a private namespace, beside release 0.1.0.

The server, its SQLite database, HTTP and MUNGE are real. The agents and their GPUs are simulated by
tests/fleet, which shares this machine's cores and has a munged of its own. Slurm takes no part.
This build has the default settings, with steering on, 50 accounts and one strict job in twenty.
Release 0.1.0 has none of those, and its agents report every 30 s, which is the most that it bears.
"""

import argparse
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rig import Cluster, Setup
from rig.fleet import BASE_W, NODES_PER_RACK, SHARE_PER_NODE_W, fleet_setup, start_fleet
from rig.measure import verdict
from rig.paths import FIRST_RELEASE
from rig.sandbox import Process

CALLERS = 8
# With the default interval, 0.1.0 needs more than two cores for the reports of 12,500 agents.
SLOW_TOML = '[agent]\ninterval = "30s"\n[server]\nsilent_after = "2m"\nlower_deadline = "20s"\n'


@dataclass(frozen=True)
class Figures:
    admissions_per_s: float
    median_ms: float
    p99_ms: float
    cut_s: float
    peak_mb: float
    phases: dict[str, Any]


def cpu_seconds(process: Process) -> float:
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def peak_megabytes(process: Process) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def loopback_bytes(cluster: Cluster) -> int:
    """Both directions, with the headers of TCP and IP."""
    devices = cluster.sandbox.path("/proc/1/net/dev").read_text()
    return int(devices.partition("lo:")[2].split()[0])


def run_fleet(cluster: Cluster) -> dict[str, Any]:
    """Prints each phase's cost as it ends, and returns the figures by phase."""
    fleet, munged = start_fleet(cluster, "--cut=site", f"--callers={CALLERS}")
    assert fleet.stdout
    assert fleet.stderr

    processes = [cluster.server.process, cluster.munged.process, fleet, munged]
    spent, sent = [0.0] * len(processes), 0
    print(f"{'':<41}CPU seconds")
    print("PHASE    SECONDS    SYNCS   FAILED   SERVER   MUNGED    FLEET   MUNGED")
    phases = {}
    for line in fleet.stdout:
        phase = json.loads(line)
        before, spent = spent, [cpu_seconds(process) for process in processes]
        costs = [now - then for then, now in zip(before, spent, strict=True)]
        sent_before, sent = sent, loopback_bytes(cluster)
        phases[phase["phase"]] = phase | {"cpu_s": sum(costs[:2]), "bytes": sent - sent_before}
        print(
            f"{phase['phase']:<7}{phase['seconds']:9.1f}{phase['syncs']:9}"
            f"{phase['failed_syncs']:9}{''.join(f'{cost:9.1f}' for cost in costs)}",
            flush=True,
        )
    assert fleet.wait() == 0, fleet.stderr.read()
    return phases


def measure(title: str, racks: int, setup: Setup) -> Figures:
    nodes = racks * NODES_PER_RACK
    print(f"\n{title}, {nodes} agents of 8 GPUs")
    with Cluster(setup) as cluster:
        phases = run_fleet(cluster)
        memory = peak_megabytes(cluster.server.process)

    # The figures count only if the work was done.
    admit, cut = phases["admit"], phases["cut"]
    assert phases["start"]["settled"], "the fleet never settled after its start"
    assert phases["settle"]["settled"], "the fleet never settled after the admissions"
    assert cut["confirmed"], "the server never confirmed the cut"
    room_w = nodes * (SHARE_PER_NODE_W * 0.75 - BASE_W)
    assert cut["gpus_after_w"] <= room_w < cut["gpus_before_w"], cut
    rate = admit["admitted"] / admit["seconds"]
    return Figures(rate, admit["p50_ms"], admit["p99_ms"], cut["seconds"], memory, phases)


def traffic(phases: dict[str, Any], racks: int) -> float:
    """Kilobytes a minute for each node at rest."""
    rest = phases["rest"]
    return float(rest["bytes"] / 1000 * 60 / rest["seconds"] / (racks * NODES_PER_RACK))


def compare(name: str, old: float, new: float, at_most: float) -> None:
    print(f"  {name:<32}{old:9.1f}{new:9.1f}  {new / old:.2f}x, {verdict(new / old, at_most)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=12_500, help="agents of 8 GPUs, in hundreds")
    tenth = max(parser.parse_args().nodes // NODES_PER_RACK // 10, 1)
    racks = tenth * 10
    print(f"{__doc__}\nThis machine has {os.cpu_count()} cores.")
    old = measure("0.1.0", racks, fleet_setup(racks, FIRST_RELEASE, SLOW_TOML))
    new = measure("This build", racks, fleet_setup(racks))
    slow = measure("This build at 0.1.0's settings", racks, fleet_setup(racks, settings=SLOW_TOML))
    # Traffic is compared at the default interval, which 0.1.0 bears with a tenth of the agents.
    old_small = measure("0.1.0 at its defaults", tenth, fleet_setup(tenth, FIRST_RELEASE, ""))
    small = measure("This build", tenth, fleet_setup(tenth))

    print(f"\nOne-node jobs are admitted {CALLERS} at a time, each with its Prolog.")
    print(f"{'':<34}{'0.1.0':>9}{'THIS':>9}")
    speed = new.admissions_per_s / old.admissions_per_s
    print(
        f"  {'admissions a second':<32}{old.admissions_per_s:9.1f}{new.admissions_per_s:9.1f}"
        f"  {speed:.2f}x, {'at' if speed >= 4 else 'UNDER'} the target of 4"
    )
    print(f"  {'median admission, ms':<32}{old.median_ms:9.1f}{new.median_ms:9.1f}")
    compare("p99 admission, ms", old.p99_ms, new.p99_ms, 1 / 6)
    compare("25% cut confirmed, s", old.cut_s, new.cut_s, 1 / 4)
    compare("server's peak, MB", old.peak_mb, new.peak_mb, 1 / 2)
    old_traffic, new_traffic = traffic(old_small.phases, tenth), traffic(new.phases, racks)
    compare("a node at rest, kB a minute", old_traffic, new_traffic, 1 / 10)
    print(
        f"At 0.1.0's settings, this build admits {slow.admissions_per_s:.0f} a second with a "
        f"p99 of {slow.p99_ms:.0f} ms, and confirms the cut in {slow.cut_s:.1f} s"
    )
    growth = new.phases["rest"]["cpu_s"] / small.phases["rest"]["cpu_s"]
    print(f"Ten times the agents cost {growth:.1f} times the CPU at rest, {verdict(growth, 12)}")


if __name__ == "__main__":
    main()

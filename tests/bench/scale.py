"""gpupowerd under a fleet of agents on loopback, in a private namespace.

The server, its SQLite database, HTTP and MUNGE are real. The agents and their GPUs are simulated by
tests/fleet, which shares this machine's cores and has a munged of its own. Slurm takes no part.
"""

import argparse
import json
import os
from pathlib import Path
from typing import Any

from rig import Cluster
from rig.fleet import BASE_W, NODES_PER_RACK, SHARE_PER_NODE_W, fleet_setup, start_fleet
from rig.measure import verdict
from rig.sandbox import Process

CALLERS = 8


def cpu_seconds(process: Process) -> float:
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def peak_megabytes(process: Process) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def run_fleet(cluster: Cluster) -> dict[str, Any]:
    """Prints each phase's cost as it ends, and returns the figures by phase."""
    fleet, munged = start_fleet(cluster, "--cut=site", f"--callers={CALLERS}")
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
    with Cluster(fleet_setup(racks)) as cluster:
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

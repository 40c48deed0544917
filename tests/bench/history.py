"""How long `gpupower job`, `jobs`, `report` and `backup` take on a large history.

The jobs are made up, and all lie in one month. They are stored by the server's own code, in about
3 GB for a million. Each time is a whole command's, with the database in the page cache.
Release 0.1.0 (commit 53147fc) makes the report by account beside this build, on the same jobs.
"""

import argparse
import json
import os
import statistics
import subprocess
import time
from datetime import UTC, datetime
from pathlib import Path

from rig import Cluster, Setup, uniform_nodes
from rig.measure import verdict
from rig.paths import BINARIES, FIRST_RELEASE, built

MONTH = "2026-11"
EDGES = [datetime(2026, 11, 1, tzinfo=UTC), datetime(2026, 12, 1, tzinfo=UTC)]
JOB_TARGET_S = 0.05
REPORT_TARGET_S = 2.0


def fill(cluster: Cluster, jobs: int, binaries: Path) -> None:
    cluster.server.stop()
    for file in cluster.state.glob("gpupowerd.*"):
        file.unlink()
    edges_ms = [str(int(edge.timestamp() * 1000)) for edge in EDGES]
    subprocess.run(
        [built("examples/fill_history", binaries), cluster.state, str(jobs), *edges_ms], check=True
    )
    cluster.server.start()


def server_cpu_s(cluster: Cluster) -> float:
    stats = (path.read_text() for path in cluster.sandbox.path("/proc").glob("[0-9]*/stat"))
    fields = next(stat for stat in stats if "(gpupowerd)" in stat).split()
    return (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")


def measure(cluster: Cluster, title: str, commands: list[str], at_most: float | None = None) -> str:
    """Prints the median over the commands, and returns the last one's output."""
    seconds, output = [], ""
    cpu_s = server_cpu_s(cluster)
    for command in commands:
        argv = ["gpupower", *command.split(), "--json"]
        start = time.perf_counter()
        output = cluster.run(*argv, env={"TZ": "UTC"}, timeout_s=600).stdout
        seconds.append(time.perf_counter() - start)
    cpu_s = (server_cpu_s(cluster) - cpu_s) / len(commands)
    median = statistics.median(seconds)
    line = f"  {title:<44}{median:7.3f} s ({min(seconds):.3f}-{max(seconds):.3f})"
    line += f", server CPU {cpu_s:.3f} s"
    print(line if at_most is None else f"{line}, {verdict(median, at_most)}", flush=True)
    return output


def beside_first_release(cluster: Cluster, jobs: int, rounds: int) -> None:
    command = f"gpupower report --month {MONTH} --by account --json".split()
    with Cluster(Setup(nodes=uniform_nodes(1), binaries=FIRST_RELEASE)) as first:
        fill(first, jobs, FIRST_RELEASE)
        seconds: dict[Cluster, list[float]] = {first: [], cluster: []}
        for _ in range(rounds):
            for each, times in seconds.items():
                start = time.perf_counter()
                output = each.run(*command, env={"TZ": "UTC"}, timeout_s=600).stdout
                times.append(time.perf_counter() - start)
                assert json.loads(output)["total"]["jobs"] == jobs
    old, new = map(statistics.median, seconds.values())
    print(f"The report by account takes {new:.2f} s, and {old:.2f} s on 0.1.0: {new / old:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    jobs, rounds = arguments.jobs, arguments.rounds
    print(__doc__, flush=True)
    with Cluster(Setup(nodes=uniform_nodes(1))) as cluster:
        fill(cluster, jobs, BINARIES)
        beside_first_release(cluster, jobs, rounds)
        print("Median (range)")
        ids = [1 + (jobs - 1) * step // 20 for step in range(21)]
        job = measure(cluster, "job ID", [f"job {it}" for it in ids], JOB_TARGET_S)
        assert json.loads(job)["job_id"] == jobs
        for options in ("--user user7", "--account account7 --profile max-p", "--since 2026-12-01"):
            measure(cluster, f"jobs {options}", [f"jobs {options}"] * rounds)
        for by in ("account", "user", "pool", "profile", "node"):
            command = f"report --month {MONTH} --by {by}"
            report = json.loads(measure(cluster, command, [command] * rounds, REPORT_TARGET_S))
            assert report["total"]["jobs"] == jobs
            assert round(report["total"]["mean_power_w"]) == 600
        backup = json.loads(measure(cluster, "backup FILE", [f"backup {cluster.work}/backup.db"]))
        print(f"The backup has {Path(backup['file']).stat().st_size / 1e6:.0f} MB")


if __name__ == "__main__":
    main()

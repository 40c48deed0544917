"""A cluster whose jobs wait for power, set up as the manual says."""

import re

from rig.cluster import Cluster
from rig.waiting import wait_until

LICENCE = "gpu_watts"


def set_up_queue(cluster: Cluster) -> None:
    """Applies the patch of `gpupower setup --queue`, and does what its last line says."""
    printed = cluster.gpupower("setup", "--queue")
    folder = printed["apply_in"]
    cluster.run("patch", "-p1", f"--directory={folder}", stdin=printed["patch"])
    cluster.run("scontrol", "reconfigure")
    cluster.run("gpupower", "config", "reload")
    wait_until((cluster.state / "queue.lua").exists, "gpupowerd to write its table")
    cluster.wait_registered()


def watts_of(cluster: Cluster, job: int | str) -> int:
    """How much of the licence a job asks for or holds."""
    shown = cluster.run("squeue", "-h", "-j", str(job), "-o", "%W").stdout
    return sum(map(int, re.findall(rf"{LICENCE}:(\d+)", shown)))


def wait_for_licence(cluster: Cluster, job: int | str) -> None:
    """Returns once Slurm has tried the job, and holds it back for power.

    The job must be the first in line, since Slurm may give those behind it no reason.
    """

    def is_waiting() -> bool:
        shown = cluster.run("squeue", "-h", "-j", str(job), "-o", "%T %r").stdout
        assert "RUNNING" not in shown, f"job {job} has started"
        return "Licenses" in shown

    wait_until(is_waiting, f"job {job} to wait for the licence")


def submit(cluster: Cluster, *options: str) -> int:
    """Queues a job that runs until `Cluster.end_job`."""
    end = f"{cluster.work}/job-$SLURM_JOB_ID.end"
    return cluster.sbatch(*options, script=f"until [ -e {end} ]; do sleep 0.05; done")

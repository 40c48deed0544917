"""Part of `make test-releases`: Slurm goes from 24.11 to 26.05 under a running job."""

import os
import signal
import subprocess
from pathlib import Path

from rig import Cluster, Setup
from rig.budget import Budget, budget_setup
from rig.jobs import enforced, report

ROOTS = Path(os.environ["SLURM_ROOTS"]).resolve()


def test_a_job_keeps_its_settings_through_an_upgrade_of_slurm():
    with Cluster(Setup(**budget_setup(), slurm_root=ROOTS / "trixie")) as cluster:
        budget = Budget(cluster)
        job = budget.start_job("n1", "--gpu-power-cap=700")
        waiting = cluster.sbatch("--nodelist=n1", "--gpus=2", "--gpu-power-cap=600")
        daemons = (cluster.slurmctld, *cluster.slurmd.values())
        for daemon in daemons:
            daemon.stop(signal.SIGTERM)

        # As with packages, running programs keep the old files and new ones get the new.
        enter = ("nsenter", f"--target={cluster.munged.process.pid}", "--mount")
        subprocess.run(
            [*enter, "mount", "--bind", ROOTS / "forky/usr", ROOTS / "trixie/usr"], check=True
        )
        assert cluster.run("sinfo", "--version").stdout.split()[-1] > cluster.slurm_version
        for daemon in daemons:
            daemon.start()
        cluster.wait_registered()

        budget.has(n1=700)
        other = budget.start_job("n2", "--gpu-power-cap=500")
        budget.has(n1=700, n2=500)
        ends = cluster.end_job(job), cluster.wait_job(waiting), cluster.end_job(other)
        assert ends == ("COMPLETED",) * 3
        budget.settles(n1=200, n2=200)
        assert enforced(cluster, job) == [("n1", 700, "")] * 2
        assert enforced(cluster, waiting) == [("n1", 600, "")] * 2
        assert report(cluster, job)["energy_j"] > 0
        cluster.check_clean()

"""`gpupower job` for arrays, steps and requeued jobs, and the lists of jobs."""

import csv
import json

import pytest

from rig import Hook, uniform_nodes
from rig.jobs import report

QUICK_AGENT = '[agent]\ninterval = "200ms"'


def test_an_array_a_step_and_a_requeued_job_each_have_their_whole_figure(start_cluster):
    cluster = start_cluster(nodes=uniform_nodes(1, gpus=2), agents=True)
    cluster.gpus.set("n1", 0, demand_w=400)
    cluster.gpus.set("n1", 1, demand_w=400)
    script = "srun true; gpupower job --json > own-$SLURM_ARRAY_TASK_ID"
    array = cluster.sbatch("--array=0-2", "--gres=gpu:1", script=script)
    cluster.wait_job(array)
    tasks = [report(cluster, f"{array}_{task}") for task in range(3)]
    whole = report(cluster, array, user="alice")
    assert whole["energy_j"] == pytest.approx(sum(task["energy_j"] for task in tasks))
    assert [task["alias"] for task in whole["tasks"]] == [task["alias"] for task in tasks]
    assert len(whole["gpus"]) == 3
    assert len(report(cluster, f"{array}.0")["tasks"]) == 3
    assert json.loads(cluster.wait_file("own-2"))["alias"] == f"{array}_2"
    assert "add up the 3 tasks" in cluster.run("gpupower", "job", str(array)).stdout
    assert "does not run inside a job" in cluster.run("gpupower", "job", check=False).stderr

    script = """
        srun --gres=gpu:1 sleep 1
        echo done > first; until [ -e go ]; do sleep 0.05; done
        srun sleep 1
        gpupower job $SLURM_JOB_ID.1 --json > second"""
    job = cluster.sbatch("--gres=gpu:2", script=script)
    cluster.wait_file("first")
    cluster.gpus.set("n1", 0, demand_w=900)
    cluster.gpus.set("n1", 1, demand_w=900)
    (cluster.work / "go").touch()
    cluster.wait_job(job)
    steps = [report(cluster, f"{job}.0"), json.loads(cluster.wait_file("second"))]
    assert [(len(it["gpus"]), it["state"], it["notices"]) for it in steps] == [
        (1, "ended", []),
        (2, "ended", []),
    ]
    assert [it["mean_power_w"] for it in steps] == pytest.approx([400, 900], rel=0.2)
    assert "no record of step" in cluster.run("gpupower", "job", f"{job}.2", check=False).stderr

    job = 900
    for restarts in "01":
        for hook in (Hook.PROLOG_SLURMCTLD, Hook.PROLOG, Hook.EPILOG, Hook.EPILOG_SLURMCTLD):
            cluster.call_hook(hook, job, env={"SLURM_JOB_RESTART_COUNT": restarts})
    latest, first = report(cluster, job), cluster.gpupower("job", str(job), "--run", "1")
    assert (first["restart_count"], latest["restart_count"]) == (0, 1)
    assert [run["energy_j"] for run in latest["earlier_runs"]] == [first["energy_j"]]
    assert latest["all_runs_energy_j"] == pytest.approx(first["energy_j"] + latest["energy_j"])


def test_jobs_that_hardly_use_their_gpus_are_listed_by_their_waste(start_cluster):
    cluster = start_cluster(nodes=uniform_nodes(2, gpus=2), agents=True, gpupower_toml=QUICK_AGENT)
    cluster.gpus.set("n2", 0, demand_w=0)
    cluster.gpus.set("n2", 1, demand_w=0)
    idle = cluster.start_job("-wn2", "--gres=gpu:2", "--job-name==cmd()")
    busy = cluster.sbatch("-wn1", "--gres=gpu:2", script="sleep 1")
    cluster.wait_job(busy)
    cluster.gpus.set("n1", 1, demand_w=0)
    half = cluster.sbatch("-wn1", "--gres=gpu:2", script="sleep 1", user="bob")
    cluster.wait_job(half)

    def listed(*options, user="root"):
        return [job["job_id"] for job in cluster.gpupower("jobs", *options, user=user)["jobs"]]

    assert listed("--idle") == [idle, half]
    assert listed("--idle", user="bob") == [half]
    assert listed("--sort", "power") == [busy, half, idle]
    assert listed("--sort", "length", "--limit", "1") == [idle]
    assert "it hardly used 1 of its 2 GPUs" in cluster.run("gpupower", "job", str(half)).stdout
    metrics = cluster.http("/metrics")[1].decode()
    assert f'gpupower_job_idle_gpus{{job_id="{idle}",user="alice"}} 2' in metrics

    cluster.end_job(idle)
    printed = cluster.run("gpupower", "jobs", "--idle", "--csv").stdout
    rows = list(csv.DictReader(printed.splitlines()))
    assert [(row["name"], row["idle_gpus"]) for row in rows] == [("'=cmd()", "2"), ("sbatch", "1")]
    wasted = cluster.gpupower("report", "--idle")["total"]["wasted_gpu_hours"]
    assert wasted == pytest.approx(sum(float(row["wasted_gpu_hours"]) for row in rows), rel=0.01)

"""A step's own options and `gpupower set`, on real Slurm with simulated GPUs."""

import pytest

from rig import Fault, uniform_nodes, wait_until
from rig.jobs import report, told

MAX_Q = "--gpu-power-profile=max-q"
RACK = """
[[domain]]
name = "rack"
limit = "1600W"
[[nodes]]
names = "n1"
parents = ["rack"]
"""
# `pause NAME` waits for the test. It is a program, so that srun can run it too.
PAUSE = '#!/bin/sh\n: > "$1.reached"; until [ -e "$1.go" ]; do sleep 0.02; done\n'


def submit(cluster, *options, script):
    pause = cluster.work / "pause"
    pause.write_text(PAUSE)
    pause.chmod(0o755)
    return cluster.sbatch(*options, script=script)


def at(cluster, name, *, go=True):
    """n1's GPUs in Slurm's order, while the job stands at that pause."""
    wait_until((cluster.work / f"{name}.reached").exists, f"the job to reach {name}")
    seen = settings(cluster)
    if go:
        (cluster.work / f"{name}.go").touch()
    return seen


def settings(cluster, node="n1"):
    gpus = sorted(cluster.gpus.on(node), key=lambda gpu: gpu.minor)
    return [(gpu.limit_w, ",".join(gpu.enforced_profiles)) for gpu in gpus]


def two_gpus(start_cluster, **setup):
    cluster = start_cluster(nodes=uniform_nodes(1, gpus=2), **setup)
    if setup.get("agents"):
        wait_until(lambda: cluster.gpupower("gpus")["gpus"], "the agent to report")
    return cluster


@pytest.mark.parametrize("server", [True, False], ids=["server", "alone"])
def test_a_steps_options_hold_on_its_gpus_until_it_ends(start_cluster, server):
    cluster = two_gpus(start_cluster, server=server)
    script = """
        srun --gpus=1 -n2 --gpu-power-profile=llm-training --gpu-power-cap=500 ./pause step
        ./pause after
        srun --export=NONE --gpu-power-profile=max-p $PWD/pause second
    """
    job = submit(cluster, "--gpus=2", "-n2", MAX_Q, script=script)
    assert at(cluster, "step") == [(500, "LLM_TRAINING"), (850, "MAX_Q")]
    assert at(cluster, "after") == [(850, "MAX_Q")] * 2
    assert at(cluster, "second") == [(1000, "MAX_P")] * 2
    assert cluster.wait_job(job) == "COMPLETED"
    assert told(cluster.output(job)) == [
        "n1: 2 GPUs at 850 W with MAX_Q",
        "n1: step 0: 1 GPU at 500 W with LLM_TRAINING",
        "n1: step 1: 2 GPUs at 1000 W with MAX_P",
    ]
    gpu = max(report(cluster, job)["gpus"], key=lambda gpu: len(gpu["timeline"]))
    course = [(period["step"], period["limit_w"]) for period in gpu["timeline"]]
    assert course == [(None, 850), (0, 500), (None, 850), (1, 1000), (None, 850)]
    assert all(period["energy_j"] > 0 for period in gpu["timeline"])
    total = sum(period["energy_j"] for period in gpu["timeline"])
    assert total == pytest.approx(gpu["energy_j"])


def test_inherited_and_repeated_options_cost_a_step_nothing(start_cluster):
    cluster = two_gpus(start_cluster)
    script = f"./pause before; srun true; srun {MAX_Q} true; ./pause after"
    job = submit(cluster, "--gpus=2", MAX_Q, "--gpu-power-cap=600", script=script)
    at(cluster, "before", go=False)
    loads = cluster.gpus.loads()
    at(cluster, "before")
    at(cluster, "after", go=False)
    assert cluster.gpus.loads() == loads
    at(cluster, "after")
    cluster.wait_job(job)
    assert len(told(cluster.output(job))) == 1


def test_of_overlapping_steps_the_earlier_keeps_a_gpu(start_cluster):
    cluster = two_gpus(start_cluster)
    script = """
        srun --overlap --gpus=1 --gpu-power-cap=500 ./pause first &
        ./pause between
        srun --overlap --gpus=2 --gpu-power-cap=700 ./pause later
        srun --overlap --gpus=2 --gpu-power-cap=700 --gpu-power-strict echo strict ran
        ./pause alone; wait; ./pause none
    """
    job = submit(cluster, "--gpus=2", script=script)
    at(cluster, "first", go=False)
    at(cluster, "between")
    assert at(cluster, "later") == [(500, ""), (700, "")]
    assert at(cluster, "alone") == [(500, ""), (1000, "")]
    at(cluster, "first")
    assert at(cluster, "none") == [(1000, "")] * 2
    cluster.wait_job(job)
    assert "step 0 was first, and keeps its settings (cap 500W)" in cluster.output(job)
    assert "strict ran" not in cluster.output(job)


def test_a_step_stays_within_its_jobs_pool_and_budget(start_cluster):
    cluster = two_gpus(start_cluster, agents=True, topology=RACK)
    cluster.gpupower("pool", "update", "default", "--allow-profiles=max-q", "--max-cap=900")
    script = """
        ./pause job
        srun --gpu-power-cap=1000 ./pause both
        srun --gpus=1 --gpu-power-cap=1000 ./pause one
        srun --gpu-power-profile=hpc ./pause forbidden
    """
    job = submit(cluster, "--gpus=2", "--gpu-power-cap=600", script=script)
    assert at(cluster, "job") == [(600, "")] * 2
    assert at(cluster, "both") == [(800, "")] * 2
    assert at(cluster, "one") == [(900, ""), (600, "")]
    assert at(cluster, "forbidden") == [(600, "")] * 2
    cluster.wait_job(job)
    assert "rack is at its power limit" in cluster.output(job)
    assert "does not allow the profile HPC" in cluster.output(job)


def test_a_step_that_is_cancelled_or_loses_its_slurmstepd_lets_go(start_cluster):
    cluster = two_gpus(start_cluster)
    script = """
        srun --gpu-power-cap=500 ./pause cancelled; ./pause after
        srun --gpu-power-cap=400 sh -c 'echo $PPID > stepd; exec ./pause killed' &
        ./pause end
    """
    job = submit(cluster, "--gpus=2", MAX_Q, script=script)
    assert at(cluster, "cancelled", go=False)[0] == (500, "MAX_Q")
    cluster.run("scancel", "--signal=KILL", f"{job}.0")
    assert at(cluster, "after")[0] == (850, "MAX_Q")
    assert at(cluster, "killed", go=False)[0] == (400, "MAX_Q")
    cluster.run("sh", "-c", f"kill -9 {(cluster.work / 'stepd').read_text()}")
    wait_until(lambda: settings(cluster)[0] == (850, "MAX_Q"), "the job's settings")
    (cluster.work / "killed.go").touch()


def test_nvml_trouble_in_a_step_stops_nothing(start_cluster):
    cluster = two_gpus(start_cluster, gpupower_toml='[hook]\ndeadline = "2s"')
    job = submit(cluster, "--gpus=2", script="./pause job; srun --gpu-power-cap=500 echo ran")
    at(cluster, "job", go=False)
    cluster.gpus.inject("n1", Fault.hang(), times=1)
    at(cluster, "job")
    assert cluster.wait_job(job) == "COMPLETED"
    assert "NVML failed" in cluster.output(job)
    assert cluster.output(job).splitlines()[-2] == "ran"


def test_set_changes_a_running_job_for_its_owner_within_its_pool(start_cluster):
    cluster = two_gpus(start_cluster, agents=True)
    cluster.gpupower("pool", "update", "default", "--allow-profiles=max-q,max-p")
    job = str(cluster.start_job("--gpus=1", MAX_Q))
    cluster.gpupower("set", "--job", job, "--cap", "50%", user="alice")
    assert settings(cluster) == [(500, "MAX_Q"), (1000, "")]
    cluster.gpupower("set", "--job", job, "--profile", "max-p", "--cap", "none")
    assert settings(cluster)[0] == (1000, "MAX_P")
    for user, change, cause in [
        ("bob", ("--job", job, "--cap=300"), "permission denied"),
        ("alice", ("--job", job, "--profile=hpc"), "does not allow"),
        ("alice", ("--job", "999", "--cap=300"), "not running"),
        ("alice", ("-n", "n1", "--cap=300"), "permission denied"),
    ]:
        refused = cluster.run("gpupower", "set", *change, user=user, check=False)
        assert (refused.returncode, cause in refused.stderr) == (1, True)
    cluster.gpupower("unset", "--job", job, user="alice")
    assert settings(cluster)[0] == (850, "MAX_Q")
    timeline = report(cluster, job)["gpus"][0]["timeline"]
    assert [period["limit_w"] for period in timeline] == [850, 500, 1000, 850]
    assert "alice" in [event["who"] for event in cluster.gpupower("events")["events"]]


def test_a_standing_setting_is_the_nodes_default_and_ceiling(start_cluster):
    cluster = start_cluster(nodes=uniform_nodes(2, gpus=2), agents=True)
    wait_until(lambda: len(cluster.gpupower("gpus")["gpus"]) == 4, "the agents to report")
    cluster.gpupower("set", "-n", "n[1-2]", "--profile", "max-q", "--cap", "700")
    assert settings(cluster) == settings(cluster, "n2") == [(700, "MAX_Q")] * 2
    job = cluster.start_job("-w", "n1", "--gpus=1", "--gpu-power-profile=max-p")
    assert settings(cluster) == [(700, "MAX_P"), (700, "MAX_Q")]
    assert "clamped to 700 W" in cluster.output(job)
    cluster.end_job(job)
    cluster.server.kill()
    cluster.reboot("n1")
    wait_until(lambda: settings(cluster) == [(700, "MAX_Q")] * 2, "the setting to come back")
    cluster.server.start()
    cluster.gpupower("unset", "-n", "n[1-2]")
    assert not cluster.gpus.altered()

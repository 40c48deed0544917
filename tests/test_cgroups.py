"""Jobs whose devices Slurm constrains with cgroups: v1 here, and v2 under `make test-cgroup-v2`."""

import subprocess

import pytest

from rig import Fault, Gpu, Hook, Node, cgroups, uniform_nodes, wait_until
from rig.budget import Budget, budget_setup, one_rack
from rig.jobs import enforced, report, srun
from rig.paths import SLURM_ROOT
from rig.waiting import SLOWDOWN

needs_cgroups = pytest.mark.skipif(bool(cgroups.obstacle()), reason=str(cgroups.obstacle()))

DEADLINE = f'hook.deadline = "{10 * SLOWDOWN:.0f}s"'
STEP = """
for minor in 0 1; do cat /dev/nvidia$minor; done 2> devices
echo $CUDA_VISIBLE_DEVICES > visible
until [ -e go ]; do sleep 0.02; done
"""
# As under PrologFlags=RunInJob, for a job with one of four GPUs that gres.conf lists by minor.
IN_JOB = """
export NVML_SIM_HIDDEN=$(echo 0 1 2 3 | tr ' ' '\\n' | grep -vx "$SLURM_JOB_GPUS" | paste -sd,)
exec "$HOOK"
"""


@needs_cgroups
@pytest.mark.parametrize("has_agent", [False, True], ids=["hooks", "agent"])
def test_a_job_that_sees_only_its_own_gpu_gets_its_settings_there(start_cluster, has_agent):
    cluster = start_cluster(
        nodes=uniform_nodes(1, gpus=2),
        constrain_devices=True,
        agents=has_agent,
        gpupower_toml=DEADLINE,
    )
    neighbour = cluster.start_job("--gpus=1", "--gpu-power-cap=400", user="bob")
    (cluster.work / "step").write_text(STEP)
    script = """
        srun --gpu-power-cap=600 --gpu-power-strict sh step
        echo over > over; until [ -e end ]; do sleep 0.02; done
    """
    job = cluster.sbatch("--gpus=1", "--gpu-power-profile=max-q", script=script)

    # Inside its cgroup the job's GPU is number 0, which on the node is the neighbour's.
    assert cluster.wait_file("visible") == "0\n"
    denied, allowed = cluster.wait_file("devices").splitlines()
    assert "not permitted" in denied
    assert "No such device" in allowed
    assert cluster.gpus.altered() == {("n1", 0): (400, ""), ("n1", 1): (600, "MAX_Q")}
    assert [gpu["limit_w"] for gpu in cluster.gpupower("gpus")["gpus"]] == [600, 400]
    assert cluster.gpupower("status")["healthy"]

    (cluster.work / "go").touch()
    cluster.wait_file("over")
    assert cluster.gpus.altered() == {("n1", 0): (400, ""), ("n1", 1): (850, "MAX_Q")}
    (cluster.work / "end").touch()
    assert cluster.wait_job(job) == "COMPLETED"
    assert enforced(cluster, job) == [("n1", 850, "MAX_Q")]
    wait_until(lambda: cluster.gpus.altered() == {("n1", 0): (400, "")}, "the job's restore")

    cluster.gpus.inject("n1", Fault.no_permission())
    strict = srun(cluster, "--gpus=1", "--gpu-power-cap=500", "--gpu-power-strict")
    assert (strict.status != 0, strict.during, bool(strict.told)) == (True, None, True)
    cluster.gpus.clear_faults()
    assert cluster.end_job(neighbour) == "COMPLETED"


def slurm_version():
    query = ["dpkg-query", f"--root={SLURM_ROOT}", "--showformat=${Version}", "--show", "slurmd"]
    return subprocess.run(query, check=True, text=True, capture_output=True).stdout


def start_in_job(start_cluster, **setup):
    """Slurm has RunInJob from 24.05. Before that, the simulated NVML hides the GPUs instead."""
    setup = {"nodes": [Node("n1", [Gpu()] * 4)], "gpupower_toml": DEADLINE, **setup}
    if slurm_version() >= "24.05" and not cgroups.obstacle():
        flags = "PrologFlags=Alloc,DeferBatch,RunInJob"
        return start_cluster(**{**setup, "constrain_devices": True, "slurm_conf": flags})
    cluster = start_cluster(**setup)
    for hook in (Hook.PROLOG, Hook.EPILOG):
        cluster.hooks.wrap(hook, IN_JOB)
    return cluster


def test_hooks_inside_their_jobs_take_no_part_of_the_node_for_all_of_it(start_cluster):
    cluster = start_in_job(start_cluster)
    first = cluster.start_job("--gpus=1", "--gpu-power-cap=400")
    second = cluster.start_job("--gpus=1", "--gpu-power-cap=500")
    assert cluster.gpus.altered() == {("n1", 0): (400, ""), ("n1", 1): (500, "")}
    assert sorted(gpu["limit_w"] for gpu in cluster.gpupower("gpus")["gpus"]) == [400, 500]
    cluster.end_job(first)
    assert cluster.gpus.altered() == {("n1", 1): (500, "")}
    cluster.end_job(second)
    assert all(report(cluster, job)["energy_j"] for job in (first, second))


@pytest.mark.parametrize("has_agent", [False, True], ids=["hooks", "agent"])
def test_hooks_inside_their_jobs_break_no_budget(start_cluster, has_agent):
    setup = budget_setup(one_rack(1900, "n1"), nodes=[Node("n1", [Gpu()] * 4)])
    budget = Budget(cluster := start_in_job(start_cluster, **setup))
    if not has_agent:
        cluster.agents["n1"].kill()
    for _ in range(2):
        cluster.start_job("--gpus=1")
    budget.check_raises()
    assert (budget.status()["gpus"], max(budget.limits("n1")) >= 700) == (4, True)

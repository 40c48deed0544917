"""Jobs whose devices Slurm constrains with cgroups."""

import pytest

from rig import Fault, cgroups, uniform_nodes, wait_until
from rig.jobs import enforced, srun

pytestmark = pytest.mark.skipif(bool(cgroups.obstacle()), reason=str(cgroups.obstacle()))

STEP = """
for minor in 0 1; do cat /dev/nvidia$minor; done 2> devices
echo $CUDA_VISIBLE_DEVICES > visible
until [ -e go ]; do sleep 0.02; done
"""


def keeper_cgroup(cluster):
    """The device cgroup of the process that holds a step's settings."""
    pid = cluster.run("pgrep", "-f", "gpupower-hook step").stdout.split()[0]
    lines = cluster.run("cat", f"/proc/{pid}/cgroup").stdout.splitlines()
    return next(line for line in lines if ":devices:" in line)


def test_a_job_that_sees_only_its_own_gpu_gets_its_settings_there(start_cluster):
    cluster = start_cluster(nodes=uniform_nodes(1, gpus=2), constrain_devices=True)
    neighbour = cluster.start_job("--gpus=1", "--gpu-power-cap=400", user="bob")
    (cluster.work / "step").write_text(STEP)
    script = (
        "srun --gpu-power-cap=600 sh step; echo over > over; until [ -e end ]; do sleep 0.02; done"
    )
    job = cluster.sbatch("--gpus=1", "--gpu-power-profile=max-q", script=script)

    # Inside its cgroup the job's GPU is number 0, which on the node is the neighbour's.
    assert cluster.wait_file("visible") == "0\n"
    denied, allowed = cluster.wait_file("devices").splitlines()
    assert "not permitted" in denied
    assert "No such device" in allowed
    assert cluster.gpus.altered() == {("n1", 0): (400, ""), ("n1", 1): (600, "MAX_Q")}
    # NVML would be half blind inside the job's cgroup.
    assert "job_" not in keeper_cgroup(cluster)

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

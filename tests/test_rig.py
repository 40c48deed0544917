"""The rig itself, on real Slurm with /bin/true as the hooks."""

import os
import select
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from rig import Cluster, Gpu, Hook, Node, Setup, wait_until

BARE = {"hooks": False, "plugin": False, "server": False}


@pytest.fixture
def start_bare(start_cluster):
    return partial(start_cluster, **BARE)


def test_the_example_cluster_runs_a_users_job_on_both_nodes(start_bare):
    cluster = start_bare()
    script = "echo $SLURMD_NODENAME $(id -un) $CUDA_VISIBLE_DEVICES"
    job = cluster.run("srun", "-N2", "--gres=gpu:b200:4", "sh", "-c", script, user="alice")
    assert sorted(job.stdout.splitlines()) == ["n1 alice 0,1,2,3", "n2 alice 0,1,2,3"]


def test_a_test_chooses_nodes_and_settings(start_bare):
    cluster = start_bare(
        nodes=[Node("mixed", [Gpu("A100"), Gpu("H100"), Gpu("H100")]), Node("cpu", [])],
        slurm_conf="KillWait=7\nPartitionName=debug Nodes=cpu",
    )
    listed = cluster.run("sinfo", "-hN", "-o", "%N %R %G %T").stdout.splitlines()
    assert sorted(listed) == [
        "cpu debug (null) idle",
        "cpu gpu (null) idle",
        "mixed gpu gpu:h100:2,gpu:a100:1 idle",
    ]
    assert "= 7 sec" in cluster.run("sh", "-c", "scontrol show config | grep KillWait").stdout


def test_mig_slices_can_be_scheduled(start_bare):
    cluster = start_bare(
        nodes=[Node("n1", [Gpu("A100", slices=["3g.20gb"] * 2)], gres="gpu:half:2")],
        gres_conf="""
            Name=gpu Type=half MultipleFiles=/dev/nvidia0,/dev/nvidia-caps/nvidia-cap[12-13]
            Name=gpu Type=half MultipleFiles=/dev/nvidia0,/dev/nvidia-caps/nvidia-cap[21-22]
        """,
    )
    assert cluster.run("srun", "--gres=gpu:2", "printenv", "SLURM_STEP_GPUS").stdout == "0,1\n"


def test_clusters_are_apart_and_leave_nothing_behind(start_bare):
    other = start_bare()
    with Cluster(Setup(**BARE)) as cluster:
        job = cluster.start_job("--gpus=1")
        assert other.run("squeue", "-h").stdout == ""
        assert cluster.job_state(job) == "RUNNING"
        init = cluster.sandbox.path("").parent
        assert init.exists()
    assert not init.exists()
    assert not cluster.folder.exists()
    assert other.wait_job(other.sbatch()) == "COMPLETED"


def test_a_cluster_dies_with_its_owner():
    code = f"""
from rig import *
cluster = Cluster(Setup(**{BARE}))
print(cluster.folder, cluster.slurmd["n1"].process.pid, flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-c", code],
        env={**os.environ, "PYTHONPATH": Path(__file__).parent},
        **pipes,
    ) as owner:
        folder, pid = owner.stdout.readline().split()
        slurmd = os.pidfd_open(int(pid))
        owner.kill()
    wait_until(lambda: select.select([slurmd], [], [], 0)[0], "slurmd to end")
    os.close(slurmd)
    shutil.rmtree(folder)


def test_a_gate_holds_one_nodes_prolog(start_bare):
    cluster = start_bare()
    gate = cluster.hooks.gate(Hook.PROLOG, "n2")
    job = cluster.sbatch("-N2", script="echo ran")
    gate.wait_reached()
    assert not (cluster.work / f"slurm-{job}.out").exists()
    gate.open()
    assert cluster.wait_job(job) == "COMPLETED"
    assert (cluster.output(job), gate.arrivals()) == ("ran\n", 1)


def test_controller_hooks_run_as_slurm_and_can_fail_or_die(start_bare):
    cluster = start_bare()
    cluster.hooks.wrap(Hook.EPILOG_SLURMCTLD, f"id -un > {cluster.work}/who")
    cluster.hooks.kill(Hook.PROLOG_SLURMCTLD)
    assert cluster.wait_job(cluster.sbatch()) == "COMPLETED"
    assert (cluster.work / "who").read_text() == "slurm\n"
    cluster.hooks.fail(Hook.PROLOG_SLURMCTLD)
    assert cluster.wait_job(cluster.sbatch("--no-requeue")) == "CANCELLED"


def test_a_job_outlives_its_daemons(start_bare):
    cluster = start_bare()
    job = cluster.start_job("-w", "n1", "--gpus=1")
    cluster.slurmctld.restart(signal.SIGTERM)
    cluster.slurmd["n1"].restart()
    assert cluster.end_job(job) == "COMPLETED"


def test_a_hook_called_by_hand_gets_only_slurms_variables(start_bare):
    cluster = start_bare()
    cluster.hooks.program = Path("/usr/bin/env")
    lines = cluster.call_hook(Hook.PROLOG, 7, gpus="1,2", env={"SLURM_CONF": None}).stdout.split()
    assert {"SLURM_JOB_ID=7", "SLURM_JOB_GPUS=1,2", "SLURMD_NODENAME=n1"} <= set(lines)
    assert not [line for line in lines if line.startswith(("PATH=", "SLURM_CONF="))]


def test_the_final_check_finds_a_drained_node(start_bare):
    cluster = start_bare()
    cluster.expect_clean = False
    cluster.hooks.fail(Hook.EPILOG)
    cluster.sbatch("-w", "n2")
    wait_until(lambda: cluster.node_states()["n2"] == "drained", "n2 to drain")
    with pytest.raises(AssertionError, match="n2: Epilog error"):
        cluster.check_clean()


def test_the_final_check_finds_a_changed_gpu(start_bare):
    cluster = start_bare()
    cluster.gpus.set("n2", 3, persistence=True, limit_w=600)
    with pytest.raises(AssertionError, match=r"n2 GPU 3: limit_w is 600\.0, was 1000\.0"):
        cluster.check_clean(restore_timeout_s=0)
    cluster.reboot("n2")

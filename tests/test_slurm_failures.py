"""Each way in which Slurm fails, kills, repeats or skips a hook. The GPUs are simulated."""

import signal

import pytest

from rig import Hook, uniform_nodes, wait_until
from rig.jobs import enforced, groups, report, srun, wait_released

MAX_Q = "--gpu-power-profile=max-q"
HELD = (850, "MAX_Q")
ONE = ("-w", "n1", "--gpus=1", MAX_Q)
BOTH = ("-N2", "--gres=gpu:1", MAX_Q)
# The shortest wait after a requeue. With none, slurmd may take the job for known and skip Prolog.
SHORT_REQUEUE = "AuthInfo=cred_expire=5"


def scontrol(cluster, *words):
    return cluster.run("scontrol", *map(str, words)).stdout


def start_now(cluster, job):
    """Skips the two minutes that a requeued job waits."""
    cluster.wait_state(job, "PENDING")
    scontrol(cluster, "update", f"JobId={job}", "StartTime=now")


def register_nodes(cluster):
    """Until a node registers with a restarted slurmctld, 22.05 cannot give its GPUs to a step."""
    for slurmd in cluster.slurmd.values():
        slurmd.restart(signal.SIGTERM)
    cluster.wait_registered()


def assert_back_to_normal(cluster):
    """Nothing is left over, and nothing stands in the next job's way."""
    cluster.hooks.restore()
    wait_released(cluster)
    ran = srun(cluster, "-w", "n1", "--gpus=1", "--gpu-power=400")
    assert (ran.during, ran.told) == ({("n1", 0): (400, "")}, ["n1: 1 GPU at 400 W"])
    wait_released(cluster)


def test_a_failed_prolog_slurmctld_requeues_a_batch_job(cluster):
    cluster.hooks.fail(Hook.PROLOG_SLURMCTLD, after=True)
    job = cluster.sbatch(*ONE)
    wait_until(lambda: "Restarts=1" in scontrol(cluster, "show", "job", job), "the requeue")
    assert (cluster.gpus.loads(), groups(cluster)) == ([], [])
    cluster.hooks.restore()
    start_now(cluster, job)
    assert cluster.wait_job(job) == "COMPLETED"
    (run,) = cluster.gpupower("jobs")["jobs"]
    assert (run["restart_count"], enforced(cluster, job)) == (1, [("n1", *HELD)])
    assert_back_to_normal(cluster)


def test_a_failed_prolog_slurmctld_ends_a_job_that_cannot_be_requeued(cluster):
    cluster.hooks.fail(Hook.PROLOG_SLURMCTLD, after=True)
    assert cluster.wait_job(cluster.sbatch("--no-requeue", *ONE)) == "CANCELLED"
    for command in ("srun", "salloc"):
        assert cluster.run(command, *ONE, "true", user="alice", check=False).returncode != 0
    cluster.wait_idle()
    assert cluster.gpus.writes() == []
    assert_back_to_normal(cluster)


def test_a_prolog_slurmctld_that_dies_by_a_signal_costs_the_job_nothing(cluster):
    for after in (False, True):
        cluster.hooks.kill(Hook.PROLOG_SLURMCTLD, after=after)
        job = cluster.start_job(*BOTH)
        assert groups(cluster) == [(job, ["n1", "n2"])]
        assert cluster.end_job(job) == "COMPLETED"
        assert enforced(cluster, job) == [("n1", *HELD), ("n2", *HELD)]
    assert_back_to_normal(cluster)


def test_a_prolog_slurmctld_that_is_timed_out(start_cluster):
    cluster = start_cluster(slurm_conf="PrologEpilogTimeout=4")
    cluster.hooks.gate(Hook.PROLOG_SLURMCTLD, after=True)
    job = cluster.sbatch(*ONE)
    wait_until(lambda: "Restarts=1" in scontrol(cluster, "show", "job", job), "the requeue")
    cluster.hooks.restore()
    start_now(cluster, job)
    assert cluster.wait_job(job) == "COMPLETED"
    assert enforced(cluster, job) == [("n1", *HELD)]
    wait_released(cluster)


def test_scancel_during_prolog_slurmctld(cluster):
    gate = cluster.hooks.gate(Hook.PROLOG_SLURMCTLD, after=True)
    job = cluster.sbatch(*ONE)
    gate.wait_reached()
    cluster.run("scancel", str(job))
    assert cluster.wait_job(job) == "CANCELLED"
    assert cluster.gpus.writes() == []
    assert_back_to_normal(cluster)


@pytest.mark.parametrize("after", [False, True], ids=["before-the-writes", "after-the-writes"])
def test_scancel_during_prolog(start_either, after):
    cluster = start_either()
    prolog = cluster.hooks.gate(Hook.PROLOG, after=after)
    ended = cluster.hooks.gate(Hook.EPILOG_SLURMCTLD, after=True)
    job = cluster.sbatch(*BOTH)
    prolog.wait_reached(2)
    cluster.run("scancel", str(job))
    ended.wait_reached()
    ended.open()
    prolog.open()
    assert cluster.wait_job(job) == "CANCELLED"
    assert_back_to_normal(cluster)
    assert [run["state"] for run in cluster.gpupower("jobs")["jobs"]] == ["ended"] * 2


@pytest.mark.parametrize("hook", [Hook.PROLOG, Hook.EPILOG], ids=lambda hook: hook.key)
def test_a_sites_own_script_fails_beside_the_hook(start_either, hook):
    cluster = start_either()
    cluster.hooks.fail(hook, "n1", after=True)
    job = cluster.sbatch(*BOTH)
    wait_until(lambda: cluster.node_states()["n1"] == "drained", "the site's script to drain n1")
    cluster.run("scancel", str(job), check=False)
    cluster.wait_idle()
    scontrol(cluster, "update", "NodeName=n1", "State=RESUME")
    assert ("n1", *HELD) in enforced(cluster, job)
    assert_back_to_normal(cluster)


def test_slurmctld_restarts_during_the_job(start_cluster):
    cluster = start_cluster(gpupower_toml='server.reconcile_interval = "1s"')
    job = cluster.start_job(*BOTH)
    cluster.slurmctld.stop()
    wait_until(lambda: "cannot check against Slurm" in cluster.server.log.read_text(), "a check")
    assert groups(cluster) == [(job, ["n1", "n2"])]
    cluster.slurmctld.start()
    register_nodes(cluster)
    assert cluster.gpus.altered() == {("n1", 0): HELD, ("n2", 0): HELD}
    assert cluster.end_job(job) == "COMPLETED"
    assert (report(cluster, job)["notices"], report(cluster, job)["energy_j"] > 0) == ([], True)
    assert_back_to_normal(cluster)


@pytest.mark.parametrize(
    ("hook", "event"),
    [
        (Hook.PROLOG_SLURMCTLD, "restart"),
        (Hook.EPILOG_SLURMCTLD, "restart"),
        (Hook.PROLOG_SLURMCTLD, "reconfigure"),
    ],
)
def test_slurmctld_restarts_during_a_controller_hook(cluster, hook, event):
    gate = cluster.hooks.gate(hook, after=hook is Hook.PROLOG_SLURMCTLD)
    job = cluster.sbatch(*ONE)
    gate.wait_reached()
    cluster.hooks.restore()
    if event == "restart":
        cluster.slurmctld.restart(signal.SIGTERM)
    else:
        scontrol(cluster, "reconfigure")
    gate.open()
    if hook is Hook.PROLOG_SLURMCTLD and cluster.slurm_version >= "26.05":
        # This release never runs the hook again, and the job is stuck.
        cluster.run("scancel", str(job))
        cluster.wait_job(job)
    else:
        assert cluster.wait_job(job) == "COMPLETED"
        assert enforced(cluster, job) == [("n1", *HELD)]
        assert len(cluster.gpupower("jobs")["jobs"]) == 1
    register_nodes(cluster)
    assert_back_to_normal(cluster)


def test_a_node_set_down_requeues_the_job_as_a_new_run(start_either):
    cluster = start_either(slurm_conf=f"{SHORT_REQUEUE}\nReturnToService=0")
    job = cluster.start_job(*BOTH)
    scontrol(cluster, "update", "NodeName=n2", "State=DOWN", "Reason=test")
    wait_released(cluster)
    (cluster.work / f"job-{job}.started").unlink()
    scontrol(cluster, "update", "NodeName=n2", "State=RESUME")
    wait_until((cluster.work / f"job-{job}.started").exists, "the second run")
    assert cluster.gpus.altered() == {("n1", 0): HELD, ("n2", 0): HELD}
    assert cluster.end_job(job) == "COMPLETED"
    runs = cluster.gpupower("jobs")["jobs"]
    assert [(run["restart_count"], run["nodes"]) for run in runs] == [(1, "n[1-2]"), (0, "n[1-2]")]
    assert report(cluster, job)["restart_count"] == 1
    assert_back_to_normal(cluster)


def test_a_dead_slurmd_runs_its_epilog_when_it_returns(start_either):
    cluster = start_either()
    script = "srun sh -c 'echo up > $SLURMD_NODENAME; sleep 600'"
    job = cluster.sbatch("--no-requeue", *BOTH, script=script)
    cluster.wait_file("n2")
    cluster.slurmd["n2"].kill()
    scontrol(cluster, "update", "NodeName=n2", "State=DOWN", "Reason=test")
    wait_until(lambda: cluster.gpus.altered() == {("n2", 0): HELD}, "n1 to be released")
    cluster.slurmd["n2"].start()
    wait_released(cluster)
    cluster.wait_job(job)
    wait_until(lambda: report(cluster, job)["energy_j"], "n2's final figures")
    assert enforced(cluster, job) == [("n1", *HELD), ("n2", *HELD)]


def test_a_suspended_job_keeps_its_gpus(start_cluster):
    cluster = start_cluster(gpupower_toml='server.reconcile_interval = "1s"')
    job = cluster.start_job(*ONE)
    scontrol(cluster, "suspend", job)
    # The release of this job shows that the server has checked against Slurm since.
    cluster.hooks.lose(Hook.EPILOG, "n2")
    srun(cluster, "-w", "n2", "--gpus=1")
    wait_until(lambda: len(groups(cluster)) < 2, "a check against Slurm")
    assert srun(cluster, "-w", "n1", "--gpus=1").during == {("n1", 0): HELD}
    assert groups(cluster) == [(job, ["n1"])]
    scontrol(cluster, "resume", job)
    assert cluster.end_job(job) == "COMPLETED"
    assert_back_to_normal(cluster)


def test_a_preempted_job_hands_its_gpu_over_and_gets_it_back(start_either):
    cluster = start_either(
        nodes=uniform_nodes(1, gpus=1),
        slurm_conf=f"""
            {SHORT_REQUEUE}
            PreemptType=preempt/partition_prio
            PreemptMode=REQUEUE
            PartitionName=urgent Nodes=ALL PriorityTier=10
        """,
    )
    low = cluster.start_job("--exclusive", *ONE)
    urgent = cluster.start_job("-p", "urgent", "--exclusive", "--gpus=1", "--gpu-power=400")
    assert cluster.gpus.altered() == {("n1", 0): (400, "")}
    assert report(cluster, low)["state"] == "ended"
    (cluster.work / f"job-{low}.end").touch()
    cluster.end_job(urgent)
    assert cluster.wait_job(low) == "COMPLETED"
    runs = [(run["job_id"], run["gpus"][0]["limit_w"]) for run in cluster.gpupower("jobs")["jobs"]]
    assert runs == [(low, 850), (urgent, 400), (low, 850)]
    wait_released(cluster)


def test_a_job_that_shrinks_releases_only_the_dropped_nodes(start_either):
    cluster = start_either(nodes=uniform_nodes(3, gpus=1))
    job = cluster.start_job("-N3", "--gres=gpu:1", MAX_Q)
    scontrol(cluster, "update", f"JobId={job}", "NodeList=n1")
    wait_until(lambda: cluster.gpus.altered() == {("n1", 0): HELD}, "n2 and n3 to be released")
    if cluster.setup.server:
        wait_until(lambda: groups(cluster) == [(job, ["n1"])], "the group to shrink")
    assert report(cluster, job)["state"] == "running"
    assert cluster.end_job(job) == "COMPLETED"
    assert enforced(cluster, job) == [(node, *HELD) for node in cluster.nodes]
    assert report(cluster, job)["energy_j"] > 0
    assert_back_to_normal(cluster)

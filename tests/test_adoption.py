"""A job gets its power and a record, whatever happened to its Prolog. The GPUs are simulated."""

import pytest

from rig import Fault, Gpu, Hook, Node, Timing, wait_until
from rig.agent import with_agent
from rig.budget import IDLE_W, Budget, budget_setup
from rig.jobs import report, srun, told

MAX_Q = "--gpu-power-profile=max-q"
HELD = (850, "MAX_Q")
GPU = ("n1", 0)
QUICK = 'agent.interval = "1s"'
OFTEN = 'reconcile_interval = "1s"'


def test_a_job_whose_prolog_is_lost_is_adopted_before_its_first_task(start_either):
    cluster = with_agent(start_either)
    cluster.hooks.lose(Hook.PROLOG)
    cluster.hooks.lose(Hook.PROLOG_SLURMCTLD)
    ran = srun(cluster, "--gpus=1", "--account=lab", MAX_Q, "--gpu-power-strict")
    assert (ran.during, cluster.gpus.altered()) == ({GPU: HELD}, {})
    (shown,) = cluster.gpupower("jobs")["jobs"]
    assert (shown["partial"], shown["user"], shown["account"]) == (True, "alice", "lab")
    assert (shown["energy_j"], shown["energy_at_least_j"] > 0) == (None, True)
    assert "partial" in cluster.run("gpupower", "job", str(ran.job)).stdout


def allocate(cluster, *options):
    """A job that has no step, so that no plugin runs for it on its node."""
    answer = cluster.run("salloc", "--no-shell", "-w", "n1", *options, user="alice")
    return int(answer.stderr.split("Granted job allocation")[1].split()[0])


@pytest.mark.parametrize("is_known", [True, False], ids=["admitted", "unknown"])
def test_a_budget_finds_a_job_that_no_hook_has_told_of(start_cluster, is_known):
    budget = Budget(cluster := start_cluster(**budget_setup(server=OFTEN)))
    cluster.hooks.lose(Hook.PROLOG)
    if not is_known:
        cluster.hooks.lose(Hook.PROLOG_SLURMCTLD)
    cluster.agents["n1"].kill()
    without_gpus = allocate(cluster)
    job = allocate(cluster, "--gpus=2", "--gpu-power-cap=700")
    (fault,) = budget.wait_status(lambda status: status["faults"], "the job to show")["faults"]
    assert f"job {job} runs" in fault["message"]

    cluster.agents["n1"].start()
    limit = 700 if is_known else 1000
    budget.settles(n1=limit)
    budget.wait_status(lambda status: status["healthy"], "a healthy cluster")
    cluster.run("scancel", str(job), str(without_gpus))
    cluster.wait_idle()
    budget.settles(n1=IDLE_W)
    (shown,) = budget.do("jobs")["jobs"]
    assert (shown["job_id"], shown["partial"]) == (job, True)
    total = budget.do("report")["total"]
    assert (total["gpu_hours"] > 0, total["energy_complete"]) == (True, False)


def test_an_agent_without_a_server_finds_such_a_job_itself(start_cluster):
    cluster = with_agent(start_cluster, server=False, gpupower_toml=QUICK)
    cluster.hooks.lose(Hook.PROLOG)
    job = allocate(cluster, "--gpus=1")
    wait_until(lambda: cluster.gpupower("jobs")["jobs"], "the adoption", 30)
    assert report(cluster, job)["partial"]


def test_an_adopted_job_gets_its_options_with_its_first_task(start_either):
    cluster = with_agent(start_either, [Gpu("H100")], gpupower_toml=f"{QUICK}\nserver.{OFTEN}")
    cluster.hooks.lose(Hook.PROLOG)
    cluster.hooks.lose(Hook.PROLOG_SLURMCTLD)
    script = "until [ -e go ]; do sleep 0.05; done; srun true 2> told"
    options = ("--gpus=1", "--gpu-power-cap=400", "--gpu-power-strict")
    salloc = cluster.spawn("salloc", *options, "sh", "-c", script, user="alice")
    wait_until(lambda: cluster.gpupower("jobs")["jobs"], "the adoption")
    (cluster.work / "go").touch()
    assert salloc.wait() == 0
    assert told((cluster.work / "told").read_text())[0] == "n1: 1 GPU at 400 W"
    assert report(cluster, 1)["strict"]


def test_in_a_budget_a_job_is_adopted_without_an_agent_too(start_cluster):
    cluster = start_cluster(**budget_setup(agents=False))
    for node in ("n1", "n2"):
        srun(cluster, "-w", node, "--gpus=2")
    cluster.hooks.lose(Hook.PROLOG)
    job = cluster.start_job("-w", "n1", "--gpus=2")
    assert [gpu.limit_w for gpu in cluster.gpus.on("n1")] == [1000] * 2
    assert report(cluster, job)["partial"]


@pytest.mark.parametrize("trouble", ["no driver", "gres.conf"])
def test_gpus_that_prolog_could_not_identify_get_their_power_later(start_cluster, trouble):
    budget = Budget(cluster := start_cluster(**budget_setup()))
    gres_conf = cluster.etc / "slurm/gres.conf"
    sound = gres_conf.read_text()
    if trouble == "gres.conf":
        gres_conf.write_text(sound.replace("File=", "Fil="))
    else:
        cluster.agents["n1"].stop()
        (cluster.state / "n1/record.json").unlink()
        cluster.gpus.inject("n1", Fault.no_driver())
        cluster.agents["n1"].start()
    job = budget.start_job("n1")
    assert "stays at its idle limit" in "".join(told(cluster.output(job)))
    assert any(f"job {job} has GPUs" in it["message"] for it in budget.status()["faults"])
    gres_conf.write_text(sound)
    cluster.gpus.clear_faults()
    budget.settles(n1=1000)
    budget.wait_status(lambda status: status["healthy"], "a healthy cluster")
    shown = report(cluster, job)
    assert (shown["partial"], len(shown["gpus"]), len(shown["notices"])) == (True, 2, 1)


def test_a_prolog_and_its_epilog_that_wait_together_make_one_record(start_cluster):
    nodes, cold = [Node("n1", [Gpu()] * 2)], Timing(start_s=8)
    cluster = start_cluster(nodes=nodes, gpupower_toml='hook.deadline = "1s"', timing=cold)
    cluster.agents["n1"].start()
    wait_until((cluster.state / "n1/agent.sock").exists, "the agent to listen")
    gate = cluster.hooks.gate(Hook.PROLOG, after=True)
    job = cluster.sbatch("--gpus=2")
    gate.wait_reached()
    cluster.run("scancel", str(job))
    gate.open()
    shown = wait_until(lambda: (it := report(cluster, job))["gpus"] and it, "the job's record")
    assert (len(shown["gpus"]), shown["partial"]) == (2, False)


def test_a_job_that_starts_on_a_full_disk_keeps_its_options_and_stays_one_run(start_either):
    cluster = with_agent(start_either, gpupower_toml=QUICK)
    cluster.agents["n1"].stop()
    folder = cluster.state / "n1"
    cluster.run("mount", "-t", "tmpfs", "-o", "size=1m,mode=755", "tmpfs", folder)
    cluster.agents["n1"].start()
    srun(cluster, "--gpus=1")
    cluster.wait_idle()
    cluster.run("cp", "/dev/zero", folder / "filler", check=False)
    job = cluster.start_job("--gpus=1", MAX_Q)
    assert cluster.gpus.altered() == {}

    cluster.run("rm", folder / "filler")
    wait_until(lambda: cluster.gpus.altered() == {GPU: HELD}, "the job's settings")
    cluster.end_job(job)
    (run,) = [it for it in cluster.gpupower("jobs")["jobs"] if it["job_id"] == job]
    assert (run["partial"], run["gpus"][0]["limit_w"]) == (False, 850)
    assert report(cluster, job)["earlier_runs"] == []


# Only a race gets this from real Slurm, as `make soak-slurm` does: a request, and no device for it.
NONE_GIVEN = {
    "odd/scontrol": """#!/bin/sh
[ "$1" != --json ] && /usr/bin/scontrol "$@" | sed s/OverSubscribe=OK/OverSubscribe=NO/""",
    "odd/squeue": """#!/bin/sh
case $* in *tres-per-node*) /usr/bin/squeue "$@" | sed 's|N/A|gres:gpu:1|'; exit ;; esac
exec /usr/bin/squeue "$@"
""",
}


@pytest.mark.parametrize("is_lost", [False, True], ids=["with its Prolog", "without"])
def test_a_job_that_slurm_gave_none_of_its_gpus_has_a_record_that_says_so(start_cluster, is_lost):
    cluster = with_agent(start_cluster, gpupower_toml='slurm.bin_dir = "/etc/odd"', etc=NONE_GIVEN)
    for name in NONE_GIVEN:
        (cluster.etc / name).chmod(0o755)
    if is_lost:
        cluster.hooks.lose(Hook.PROLOG)
    ran = srun(cluster, MAX_Q)
    cluster.wait_idle()
    assert is_lost or "none of the GPUs" in ran.told[0]
    (shown,) = cluster.gpupower("jobs")["jobs"]
    assert (shown["nodes"], shown["state"], shown["energy_j"]) == ("n1", "ended", None)
    assert "none of the GPUs" in cluster.run("gpupower", "job", str(ran.job)).stdout

"""A slow driver makes things late, and never wrong. The GPUs and their delays are simulated."""

import pytest

from rig import Fault, Timing, uniform_nodes, wait_until
from rig.budget import IDLE_W, Budget, budget_setup, one_rack
from rig.jobs import enforced, report, srun, told

EIGHT = uniform_nodes(1, gpus=8)
STRICT_MAX_Q = ("--gpu-power-profile=max-q", "--gpu-power-strict")
HELD = {("n1", minor): (850, "MAX_Q") for minor in range(8)}
SLOW = Timing(call_s=0.1)
# The agent's own rounds would count too.
NO_TELEMETRY = 'agent.interval = "1h"'


def rack(start_cluster, limit_w, toml=""):
    toml = f"policy.idle_limit = {IDLE_W}\n{toml}"
    setup = budget_setup(one_rack(limit_w, "n1"), nodes=EIGHT, gpupower_toml=toml)
    return Budget(start_cluster(**setup))


def test_slow_writes_lose_no_job(start_cluster):
    budget = rack(start_cluster, 9000)
    cluster = budget.cluster
    cluster.gpus.inject("n1", Fault.delay(0.35).on("SetPowerManagementLimit"))
    job = budget.start_job("n1", *STRICT_MAX_Q)
    assert cluster.gpus.altered() == HELD
    assert told(cluster.output(job)) == ["n1: 8 GPUs at 850 W with MAX_Q"]
    assert (report(cluster, job)["state"], budget.status()["gpus_in_use"]) == ("running", 8)


def test_a_slow_agent_lowers_before_it_surveys_and_runs_a_strict_job(start_cluster):
    budget = rack(start_cluster, 7000)
    cluster = budget.cluster
    cluster.agents["n1"].kill()
    cluster.gpus.reboot("n1")
    cluster.gpus.set_timing("n1", SLOW)
    # It would stop the agent for good, if the survey came first.
    cluster.gpus.inject("n1", Fault.hang().on("GetGpuInstanceProfileInfo"))
    cluster.agents["n1"].start()
    budget.settles(n1=IDLE_W)
    cluster.gpus.clear_faults()
    assert srun(cluster, "--gpus=8", *STRICT_MAX_Q).during == HELD
    assert "afresh" not in cluster.logs()["agent-n1.log"]
    cluster.gpus.set_timing("n1", Timing())


@pytest.mark.parametrize("has_agent", [True, False], ids=["agent", "hooks"])
def test_a_cold_driver_only_delays_a_strict_job(start_cluster, has_agent):
    cluster = start_cluster(nodes=EIGHT, timing=Timing(cold_gpu_s=2))
    if has_agent:
        cluster.agents["n1"].start()
        wait_until((cluster.state / "n1/agent.sock").exists, "the agent to listen")
    ran = srun(cluster, "--gpus=8", *STRICT_MAX_Q)
    assert (ran.during, ran.told) == (HELD, ["n1: 8 GPUs at 850 W with MAX_Q"])
    assert cluster.node_states() == {"n1": "idle"}


def test_hooks_that_pass_their_deadline_finish_in_the_background(start_cluster):
    cluster = start_cluster(
        nodes=EIGHT, timing=Timing(call_s=0.05), gpupower_toml='hook.deadline = "1s"'
    )
    ran = srun(cluster, "--gpus=8", *STRICT_MAX_Q)
    assert ran.during == HELD
    wait_until(lambda: report(cluster, ran.job)["state"] == "ended", "the job's record")
    assert enforced(cluster, ran.job) == [("n1", 850, "MAX_Q")] * 8


@pytest.mark.parametrize(
    ("has_agent", "call_s"), [(True, 0.1), (False, 0.01)], ids=["agent", "hooks"]
)
def test_64_steps_at_once_all_get_their_options(start_cluster, has_agent, call_s):
    cluster = start_cluster(nodes=EIGHT, agents=has_agent)
    script = """
        until [ -e go ]; do sleep 0.05; done
        for i in $(seq 64); do srun --overlap -n1 --gres=gpu:1 --gpu-power-cap=600 true & done
        wait; echo done > done
        until [ -e end ]; do sleep 0.05; done
    """
    job = cluster.sbatch("--gres=gpu:8", "-n16", script=f"echo up > up{script}")
    cluster.wait_file("up")
    cluster.gpus.set_timing("n1", Timing(call_s=call_s))
    (cluster.work / "go").touch()
    cluster.wait_file("done")
    lines = [line.split(": ", 2)[2] for line in told(cluster.output(job))]
    assert (lines, cluster.gpus.altered()) == (["1 GPU at 600 W"] * 64, {})
    cluster.gpus.set_timing("n1", Timing())
    (cluster.work / "end").touch()


@pytest.mark.parametrize("case", ["agent", "budget", "hooks"])
def test_starting_a_job_on_8_gpus_takes_at_most_150_calls(start_cluster, case):
    if case == "budget":
        cluster = rack(start_cluster, 9000, NO_TELEMETRY).cluster
    else:
        cluster = start_cluster(nodes=EIGHT, agents=case == "agent", gpupower_toml=NO_TELEMETRY)
    srun(cluster, "--gpus=8")
    before = cluster.gpus.calls("n1")
    cluster.start_job("--gpus=8", "--gpu-power-profile=max-q,llm-training")
    calls = cluster.gpus.calls("n1") - before
    assert cluster.gpus.altered() == dict.fromkeys(HELD, (850, "MAX_Q,LLM_TRAINING"))
    assert calls.total() <= 150, calls

"""The agent as a node's one writer, and as a neighbour. The GPUs are simulated."""

import signal
import stat

import pytest

from rig import Fault, Gpu, Hook, InUse, Node, uniform_nodes, wait_until
from rig.agent import with_agent
from rig.budget import IDLE_W, Budget, budget_setup
from rig.gpus import when_free
from rig.jobs import report, srun, told

MAX_Q = "--gpu-power-profile=max-q"
HELD = (850, "MAX_Q")
GPU = ("n1", 0)
QUICK = 'agent.interval = "1s"'
OFTEN = 'reconcile_interval = "1s"'


def test_hooks_and_steps_leave_nvml_to_the_agent(start_either):
    cluster = with_agent(start_either)
    job = cluster.sbatch("--gpus=1", MAX_Q, script="srun --gpu-power-cap=500 true")
    cluster.wait_job(job)
    assert told(cluster.output(job))[1] == "n1: step 0: 1 GPU at 500 W with MAX_Q"
    (load,) = cluster.gpus.loads()
    assert {write.pid for write in cluster.gpus.writes()} == {load.pid}
    socket = (cluster.state / "n1/agent.sock").stat()
    assert (socket.st_uid, stat.S_IMODE(socket.st_mode)) == (0, 0o600)
    second = cluster.run("gpupower-hook", "agent", "--node", "n1", check=False)
    assert (second.returncode, "another agent" in second.stderr) == (1, True)


def test_the_debug_log_shows_each_write_and_each_exchange(start_cluster):
    cluster = start_cluster(nodes=uniform_nodes(1, gpus=1), gpupower_toml='log.level = "debug"')
    log = cluster.folder / "hooks.log"
    cluster.hooks.capture(log)
    srun(cluster, "--gpus=1", MAX_Q)
    assert "GPU 0: set the limit to 850 W: Ok" in log.read_text()
    assert "GPU 0: set the profiles to [MAX_Q]: Ok" in log.read_text()
    assert "the server answered generation" in log.read_text()


def test_the_socket_works_under_a_long_state_dir(start_cluster):
    folder = f"/run/{'long-name-' * 12}"
    cluster = with_agent(start_cluster, gpupower_toml=f'state_dir = "{folder}"')
    assert (srun(cluster, "--gpus=1", MAX_Q).during, len(cluster.gpus.loads())) == ({GPU: HELD}, 1)


@pytest.mark.parametrize("how", ["stopped", "killed"])
def test_hooks_do_the_work_of_an_agent_that_is_gone(start_cluster, how):
    cluster = with_agent(start_cluster)
    if how == "stopped":
        cluster.freeze_agent("n1")
    else:
        cluster.agents["n1"].kill()
    ran = srun(cluster, "--gpus=1", MAX_Q, "--gpu-power-strict")
    assert (ran.during, cluster.gpus.altered()) == ({GPU: HELD}, {})
    cluster.agents["n1"].process.send_signal(signal.SIGCONT)
    assert srun(cluster, "--gpus=1").during == {}
    assert len(cluster.gpupower("jobs")["jobs"]) == 2


def test_a_driver_that_hangs_under_the_agent_is_told_and_later_made_up_for(start_cluster):
    cluster = with_agent(start_cluster, gpupower_toml=f'hook.deadline = "2s"\n{QUICK}')
    cluster.gpus.inject("n1", Fault.hang())
    job = cluster.start_job("--gpus=1", MAX_Q)
    assert any("NVML failed" in line for line in told(cluster.output(job)))
    cluster.gpus.clear_faults()
    wait_until(lambda: cluster.gpus.altered() == {GPU: HELD}, "the job's settings")


def test_a_broken_config_strands_no_job_and_blocks_no_emergency_command(start_cluster):
    budget = Budget(cluster := start_cluster(**budget_setup()))
    config = cluster.etc / "gpupower/gpupower.toml"
    sound = config.read_text()
    config.write_text(sound.replace("state_dir", "stat_dir"))
    job = budget.start_job("n1")
    budget.has(n1=1000)
    cluster.agents["n1"].restart()
    everyone = {"gpupowerd,n[1-2]", "this machine"}
    budget.wait_status(
        lambda it: {fault["nodes"] for fault in it["faults"]} == everyone, "the typo"
    )

    assert "stat_dir" in cluster.run("gpupower", "mode", "pause").stderr
    cluster.agents["n2"].stop()
    cluster.run("gpupower-hook", "restore", env={"SLURMD_NODENAME": "n2"})
    assert budget.limits("n2") == [1000] * 2
    budget.excuse_raises()
    config.write_text(sound)
    cluster.agents["n2"].start()
    budget.do("mode enforce")
    budget.wait_status(lambda status: status["healthy"], "a healthy cluster")
    assert not report(cluster, job)["partial"]


def test_the_next_job_gets_a_bundle_as_it_was_edited(start_cluster):
    cluster = with_agent(start_cluster, server=False)
    with (cluster.etc / "gpupower/gpupower.toml").open("a") as config:
        config.write('[bundles.MaxQ]\ntarget = "70%"\n')
    assert srun(cluster, "--gpus=1", MAX_Q).during == {GPU: (700, "MAX_Q")}


@pytest.mark.parametrize("has_agent", [True, False], ids=["agent", "hooks"])
def test_a_cap_that_a_later_prolog_resets_is_set_again(start_cluster, has_agent):
    gpus = [Gpu("H100", persistence=True)]
    if has_agent:
        cluster = with_agent(start_cluster, gpus)
    else:
        cluster = start_cluster(nodes=[Node("n1", gpus)])
    for site_limit, state in ((700, "COMPLETED"), (300, "FAILED")):
        gate = cluster.hooks.gate(Hook.PROLOG, after=True)
        job = cluster.sbatch("--gpus=1", "--gpu-power-cap=400", "--gpu-power-strict")
        gate.wait_reached()
        cluster.gpus.set(*GPU, limit_w=site_limit)
        gate.open()
        assert cluster.wait_job(job) == state
        limit = min(400, site_limit)
        assert told(cluster.output(job))[0] == f"n1: 1 GPU at {limit} W"
        assert report(cluster, job)["gpus"][0]["timeline"][-1]["limit_w"] == limit
        writes = [it.new for it in cluster.gpus.writes() if it.what == "limit_w"]
        assert writes[:3] == [400, 400, 700]
    cluster.gpus.set(*GPU, limit_w=700)


def test_without_persistence_mode_only_the_agent_announces_a_cap(start_cluster):
    cluster = start_cluster(nodes=uniform_nodes(1, 1, "L40S"))
    cluster.gpus.inject("n1", Fault.error(3).on("SetPersistenceMode"))
    ran = srun(cluster, "--gpus=1", "--gpu-power-cap=200")
    assert (ran.during, ran.told[0]) == ({}, "n1: 1 GPU at 350 W")
    assert any("persistence mode" in line for line in ran.told)
    assert srun(cluster, "--gpus=1", "--gpu-power-cap=200", "--gpu-power-strict").during is None
    job = cluster.sbatch("--gpus=1", script="srun --gpu-power-cap=200 true")
    cluster.wait_job(job)
    assert told(cluster.output(job))[0] == "n1: step 0: 1 GPU at 350 W"

    cluster.agents["n1"].start()
    wait_until(lambda: cluster.gpus.has_clients("n1"), "the agent to start")
    ran = srun(cluster, "--gpus=1", "--gpu-power-cap=200", "--gpu-power-strict")
    assert (ran.during, ran.told) == ({GPU: (200, "")}, ["n1: 1 GPU at 200 W"])


@pytest.mark.parametrize("way", ["drain", "drain alone", "pause"])
def test_the_agent_lets_go_for_a_reset_and_a_driver_upgrade(start_cluster, way):
    is_alone = way == "drain alone"
    toml = QUICK if is_alone else f"{QUICK}\nserver.{OFTEN}"
    cluster = with_agent(start_cluster, server=not is_alone, gpupower_toml=toml)
    with pytest.raises(InUse):
        cluster.gpus.reset(*GPU)
    if way == "pause":
        cluster.gpupower("mode", "pause", "-n", "n1")
    else:
        cluster.run("scontrol", "update", "NodeName=n1", "State=DRAIN", "Reason=Xid")
    when_free(lambda: cluster.gpus.reset(*GPU))
    when_free(lambda: cluster.gpus.upgrade_driver("n1", "610.1"))
    if way == "pause":
        assert cluster.gpupower("status")["healthy"]
        cluster.gpupower("mode", "enforce", "-n", "n1")
    else:
        cluster.run("scontrol", "update", "NodeName=n1", "State=RESUME")
    assert srun(cluster, "--gpus=1", MAX_Q).during == {GPU: HELD}
    assert "610.1" in cluster.run("gpupower", "gpu", "n1:0").stdout


def test_a_gpu_that_is_reset_inside_a_budget_comes_down_again(start_cluster):
    budget = Budget(cluster := start_cluster(**budget_setup(server=OFTEN)))
    cluster.run("scontrol", "update", "NodeName=n1", "State=DRAIN", "Reason=Xid")
    when_free(lambda: cluster.gpus.reset(*GPU))
    budget.settles(n1=IDLE_W)
    cluster.run("scontrol", "update", "NodeName=n1", "State=RESUME")
    budget.start_job("n1")
    budget.settles(n1=1000)


def test_the_agent_finds_its_name_in_slurm(start_cluster):
    cluster = start_cluster(nodes=uniform_nodes(1, gpus=1))
    agent = cluster.spawn("gpupower-hook", "agent")
    wait_until(lambda: list(cluster.state.glob("*/agent.sock")), "the agent to listen")
    assert [it.parent.name for it in cluster.state.glob("*/agent.sock")] == ["n1"]
    agent.kill()

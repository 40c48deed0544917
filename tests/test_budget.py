"""Slurm jobs under a power budget, with agents. Every raise in NVML's log is replayed."""

import random

import pytest

from rig import Fault, Hook, uniform_nodes, wait_until
from rig.budget import IDLE_W, TIGHT_RACK, URGENT, Budget, budget_setup, one_rack
from rig.replay import is_raise, overloads

TWO_FEEDS = """
[[domain]]
name = "feed-a"
limit = "6kW"
redundant = true
[[domain]]
name = "feed-b"
limit = "6kW"
redundant = true
[[domain]]
name = "rack1"
limit = "3.2kW"
efficiency = 0.95
parents = ["feed-a", "feed-b"]
[[domain]]
name = "rack2"
limit = "3.2kW"
efficiency = 0.9
parents = ["feed-a", "feed-b"]
[[nodes]]
names = "n[1-2]"
parents = ["rack1"]
base_load = "100W"
[[nodes]]
names = "n[3-4]"
parents = ["rack2"]
base_load = "100W"
"""


@pytest.fixture
def budget(start_cluster):
    return Budget(start_cluster(**budget_setup()))


def test_no_raise_breaks_a_limit_while_jobs_churn_and_daemons_are_killed(start_cluster):
    budget = Budget(start_cluster(**budget_setup(TWO_FEEDS, nodes=uniform_nodes(4, gpus=2))))
    cluster = budget.cluster
    chance = random.Random(3)
    victim = cluster.start_job("--nodes=4", "--gres=gpu:1")
    for _ in range(12):
        before = len(cluster.gpus.writes())
        options = [
            f"--nodes={chance.randint(1, 3)}",
            "--gres=gpu:1",
            chance.choice([URGENT, URGENT, "--account=vip", "--partition=gpu"]),
            f"--gpu-power-cap={chance.choice(['100%', '900', '650'])}",
        ]
        job = cluster.sbatch(*options, script="sleep 1")
        # The kill falls among the writes that the job sets off.
        wait_until(lambda before=before: len(cluster.gpus.writes()) > before, "a write")
        chance.choice([cluster.server, cluster.agents[chance.choice(cluster.nodes)]]).restart()
        if chance.random() < 0.4:
            cluster.run("scancel", str(job))
    wait_until(lambda: cluster.run("squeue", "-ho", "%A").stdout.split() == [str(victim)], "calm")

    # Nothing has leaked: the first job gets its target back, and in the end only idle load is left.
    for node in cluster.nodes:
        budget.settles(**{node: [IDLE_W, 1000]})
    assert any("throttled" in reason for _, reason in budget.timeline(victim))
    cluster.run("scancel", str(victim))
    budget.settles(**dict.fromkeys(cluster.nodes, IDLE_W))
    wait_until(lambda: not budget.groups(), "every group to go")
    budget.wait_status(
        lambda status: (
            [it["charge_w"] for it in status["domains"] if "rack" in it["name"]] == [1000, 1000]
        ),
        "the racks' charges to fall to idle",
    )
    assert set(cluster.node_states().values()) == {"idle"}

    # The budget was used to the full: the same log breaks feeds that are 2% smaller.
    events = cluster.gpus.events()
    assert sum(map(is_raise, events)) > 20
    assert overloads(events, TWO_FEEDS) == []
    assert overloads(events, TWO_FEEDS.replace("6kW", "5.9kW"))


def test_the_replay_finds_the_raises_of_a_server_that_was_told_too_high_a_limit(start_cluster):
    budget = Budget(start_cluster(**budget_setup(one_rack(4200))))
    budget.start_job("n1")
    budget.start_job("n2")
    budget.has(n1=1000, n2=1000)
    (found,) = overloads(budget.cluster.gpus.events(), TIGHT_RACK)
    assert (found.write.node, found.domain, found.load_w) == ("n2", "rack", 4200)


def test_jobs_share_by_priority_and_freed_watts_return(budget):
    cluster = budget.cluster
    first = budget.start_job("n1")
    budget.has(n1=1000, n2=IDLE_W)

    for options, kept, taken in [
        ([URGENT], 600, 1000),
        (["--account=vip", "--gpu-power-profile=max-q"], 750, 850),
        ([], 800, 800),
    ]:
        second = budget.start_job("n2", *options)
        # A job has its watts before its script starts.
        budget.has(n1=kept, n2=taken)
        status = budget.status()
        assert status["healthy"]
        assert f"slurm-{first}" in [it["group"] for it in status["throttled"]]
        cluster.end_job(second)
        budget.settles(n1=1000, n2=IDLE_W)

    cluster.end_job(first)
    history = budget.timeline(first)
    assert [limit for limit, _ in history] == [1000, 600, 1000, 750, 1000, 800, 1000]
    assert "rack" in history[1][1]

    budget.start_job("n1", URGENT)
    budget.start_job("n2")
    budget.has(n1=1000, n2=600)


def test_two_jobs_on_one_node_have_their_own_grants(start_cluster):
    budget = Budget(start_cluster(**budget_setup(one_rack(2300))))
    cluster = budget.cluster
    cluster.start_job("-wn1", "--gres=gpu:1")
    cluster.start_job("-wn1", "--gres=gpu:1", URGENT)
    budget.has(n1=[1000, 700], n2=IDLE_W)
    assert len(budget.groups()) == 2


def test_a_strict_job_gets_its_target_or_learns_why_not(budget):
    cluster = budget.cluster
    holder = budget.start_job("n1", URGENT)
    strict = ["-wn2", "--gres=gpu:2", "--gpu-power-strict"]
    before = len(cluster.gpus.writes())

    srun = cluster.run("srun", *strict, "touch", "ran", user="alice", check=False)
    assert srun.returncode != 0
    assert "800 W are missing" in srun.stderr
    assert "rack" in srun.stderr

    batch = cluster.sbatch(*strict, script="touch ran")
    wait_until(lambda: budget.attempt(f"job {batch}", "alice").returncode == 0, "the refusal")
    assert "800 W are missing" in budget.attempt(f"job {batch}", "alice").stdout
    assert cluster.gpupower("job", str(batch))["state"] == "refused"
    cluster.run("scancel", str(batch))
    assert not (cluster.work / "ran").exists()
    assert len(cluster.gpus.writes()) == before
    assert list(budget.groups()) == [f"slurm-{holder}"]

    modest = cluster.start_job(*strict, "--gpu-power-cap=600")
    budget.has(n1=1000, n2=600)
    cluster.end_job(modest)


def test_a_strict_job_that_can_never_fit_is_not_requeued(budget):
    job = budget.cluster.sbatch("-N2", "--gres=gpu:2", "--gpu-power-strict")
    assert budget.cluster.wait_job(job) in ("CANCELLED", "FAILED")
    assert "idle cluster" in budget.do(f"job {job}")["refusal"]


def test_a_job_whose_floors_do_not_fit_runs_starved_and_rises_when_it_can(start_cluster):
    budget = Budget(start_cluster(**budget_setup(one_rack(1800))))
    cluster = budget.cluster
    first = budget.start_job("n1")
    budget.has(n1=600, n2=IDLE_W)

    srun = cluster.run("srun", "-wn2", "--gres=gpu:2", "true", user="alice")
    assert "starved" in srun.stderr

    second = budget.start_job("n2")
    budget.has(n1=500, n2=300)
    assert [it["group"] for it in budget.status()["starved"]] == [f"slurm-{second}"]
    assert "Starved" in budget.refused("status")
    cluster.end_job(first)
    budget.settles(n1=IDLE_W, n2=600)
    assert budget.do(f"job {second}")["starved"]
    assert not budget.do(f"job {first}")["starved"]


def test_without_the_server_limits_only_go_down(budget):
    cluster = budget.cluster
    first = budget.start_job("n1")
    cluster.server.kill()
    mark = len(cluster.gpus.events())

    srun = cluster.run("srun", "-wn2", "--gres=gpu:2", "true", user="alice")
    assert "starved" in srun.stderr
    strict = ["srun", "-wn2", "--gres=gpu:2", "--gpu-power-strict", "touch", "ran"]
    assert cluster.run(*strict, user="alice", check=False).returncode != 0
    assert not (cluster.work / "ran").exists()
    second = budget.start_job("n2", URGENT)
    cluster.gpus.set("n2", 0, limit_w=900)
    budget.settles(n1=1000, n2=IDLE_W)
    cluster.end_job(first)
    budget.has(n1=IDLE_W, n2=IDLE_W)
    assert not any(map(is_raise, cluster.gpus.events()[mark:]))

    cluster.server.start()
    budget.settles(n1=IDLE_W, n2=1000)
    assert budget.do(f"job {second}")["starved"]
    wait_until(lambda: budget.do(f"job {first}")["state"] == "ended", "the outbox to arrive")


@pytest.mark.parametrize("trouble", ["dead agent", "ignored writes"])
def test_a_gpu_that_misses_its_deadline_to_lower_becomes_fixed_load(start_cluster, trouble):
    budget = Budget(start_cluster(**budget_setup(server='lower_deadline = "2s"')))
    cluster = budget.cluster
    budget.start_job("n1")
    if trouble == "dead agent":
        cluster.agents["n1"].kill()
    else:
        cluster.gpus.inject("n1", Fault.ignored_writes())

    strict = ["srun", "-wn2", "--gres=gpu:2", URGENT, "--gpu-power-strict", "touch", "ran"]
    assert cluster.run(*strict, user="alice", check=False).returncode != 0
    assert not (cluster.work / "ran").exists()

    budget.start_job("n2", URGENT)
    budget.settles(n1=1000, n2=600)
    (fault, *_) = budget.status()["faults"]
    assert fault["nodes"] == "n1"
    assert "deadline" in fault["message"]

    cluster.gpus.clear_faults()
    if trouble == "dead agent":
        cluster.agents["n1"].start()
    budget.settles(n1=600, n2=1000)
    budget.wait_status(lambda status: status["healthy"], "the fault to clear")


def test_a_job_s_watts_move_only_once_it_has_left_its_gpus(budget):
    cluster = budget.cluster
    budget.start_job("n2")
    cancelled = budget.start_job("n1", URGENT)
    gate = cluster.hooks.gate(Hook.EPILOG, "n1")
    cluster.run("scancel", str(cancelled))
    gate.wait_reached()
    wait_until(
        lambda: budget.groups()[f"slurm-{cancelled}"]["activation_status"] == "deactivating",
        "EpilogSlurmctld",
    )
    budget.has(n1=1000, n2=600)
    gate.open()
    budget.settles(n1=IDLE_W, n2=1000)

    cluster.hooks.lose(Hook.EPILOG)
    cluster.hooks.lose(Hook.PROLOG_SLURMCTLD)
    unannounced = budget.start_job("n1", URGENT)
    budget.has(n1=1000, n2=600)
    cluster.end_job(unannounced)
    budget.settles(n1=IDLE_W, n2=1000)


def test_hooks_alone_keep_the_budget(start_cluster):
    budget = Budget(start_cluster(**budget_setup(server='lower_deadline = "1s"', agents=False)))
    first = budget.start_job("n1")
    budget.has(n1=600, n2=1000)
    budget.start_job("n2", URGENT)
    budget.has(n1=600, n2=1000)
    budget.cluster.end_job(first)
    budget.has(n1=IDLE_W, n2=1000)

"""What idle GPUs rest at by default, and what jobs get while gpupowerd is away."""

import shutil

from rig import wait_until
from rig.budget import Budget, budget_setup, one_rack
from rig.jobs import srun, told


def test_a_budget_with_room_writes_nothing_and_its_outage_slows_nobody(start_cluster):
    budget = Budget(start_cluster(**budget_setup(one_rack(4200), idle_w=None)), idle_w=1000)
    cluster = budget.cluster
    assert srun(cluster, "-N2", "--gres=gpu:2").told == []
    cluster.server.kill()
    strict = srun(cluster, "-N2", "--gres=gpu:2", "--gpu-power-strict")
    assert strict.status == 0, strict.stderr
    cluster.server.start()
    budget.wait_status(lambda status: status["healthy"], "the nodes to report again")
    assert cluster.gpus.writes() == []


def test_idle_gpus_rest_at_the_spare_watts_which_the_next_job_has_offline(start_cluster):
    budget = Budget(start_cluster(**budget_setup(idle_w=None)), idle_w=800)
    cluster = budget.cluster
    first = budget.start_job("n1")
    budget.has(n1=1000, n2=600)

    cluster.server.kill()
    cluster.end_job(first)
    budget.has(n1=1000, n2=600)
    capped = budget.start_job("n1", "--gpu-power-cap=300")
    budget.has(n1=300)
    cluster.end_job(capped)
    whole = budget.start_job("n1")
    single = cluster.start_job("-wn2", "--gres=gpu:1")
    budget.has(n1=1000, n2=[200, 1000])
    assert told(cluster.output(whole) + cluster.output(single)) == []

    writes = len(cluster.gpus.writes())
    cluster.server.start()
    budget.wait_status(lambda it: it["healthy"] and it["gpus_in_use"] == 3, "the nodes' reports")
    assert len(cluster.gpus.writes()) == writes
    for job in (whole, single):
        cluster.end_job(job)
    budget.settles(n1=800, n2=800)


def test_a_diskless_node_that_boots_in_an_outage_stays_low_and_says_so(start_cluster):
    budget = Budget(start_cluster(**budget_setup(idle_w=None)), idle_w=800)
    cluster = budget.cluster
    cluster.server.kill()
    cluster.agents["n1"].kill()
    shutil.rmtree(cluster.state / "n1")
    cluster.gpus.reboot("n1")
    cluster.agents["n1"].start()
    budget.settles(n1=200, n2=800)
    job = budget.start_job("n1")
    budget.has(n1=200)
    assert "since it booted" in cluster.output(job)
    assert any("since it booted" in log for name, log in cluster.logs().items() if "n1" in name)

    cluster.server.start()
    budget.settles(n1=1000, n2=600)
    wait_until(lambda: budget.do(f"job {job}")["starved"], "the job's record")

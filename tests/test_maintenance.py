"""Nodes that are handed to an engineer inside a budget. The GPUs are simulated."""

import json
import shutil

from rig import Fault, wait_until
from rig.budget import IDLE_W, Budget, budget_setup, one_rack
from rig.jobs import srun
from rig.replay import overloads


def stages(budget):
    return [(it["nodes"], it["stage"]) for it in budget.status()["maintenance"]]


def site_limits(budget):
    return [gpu["site_limit_w"] for gpu in budget.do("gpus -n n1")["gpus"]]


def test_an_engineer_has_the_node_and_the_budget_holds(start_cluster):
    budget = Budget(cluster := start_cluster(**budget_setup()))
    gpus = cluster.gpus
    gpus.set("n1", 0, limit_w=900)
    wait_until(lambda: site_limits(budget) == [900, 1000], "the site limit")
    job = budget.start_job("n2")
    budget.settles(n1=IDLE_W, n2=1000)

    assert "800 W are missing in rack" in budget.refused("maintenance start -n n[1-2]")
    assert "permission denied" in budget.refused("maintenance start -n n1", user="alice")
    losses = [{"group": f"slurm-{job}", "gpus": 2, "lost_w": 800}]
    assert budget.do("maintenance start -n n1 --dry-run")["losses"] == losses
    budget.has(n1=IDLE_W, n2=1000)

    assert budget.do("maintenance start -n n1")["losses"] == losses
    budget.has(n1=[900, 1000], n2=600)
    calls = gpus.calls("n1")
    gpus.upgrade_driver("n1", "610.1")
    gpus.set("n1", 1, limit_w=300, persistence=True)
    cluster.server.restart()
    budget.do("domain set rack --limit 3200W")
    budget.has(n1=[1000, 300], n2=500)
    budget.do("domain reset rack")
    budget.settles(n1=[1000, 300], n2=600)
    assert gpus.calls("n1") == calls

    assert (stages(budget), budget.status()["healthy"]) == ([("n1", "handed_over")], True)
    assert "n1: handed over" in budget.attempt("status").stdout
    shown = wait_until(
        lambda: (gpu := budget.do("gpus -n n1")["gpus"][1])["limit_w"] is None and gpu, "no reading"
    )
    assert "in maintenance" in shown["reason"]
    assert b'gpupower_node_maintenance{node="n1"} 1' in cluster.http("/metrics")[1]
    findings = json.loads(budget.attempt("doctor --json").stdout)["findings"]
    assert any("maintenance end -n n1" in finding["fix"] for finding in findings)

    cluster.agents["n1"].restart()
    ran = srun(cluster, "--nodelist=n1", "--gres=gpu:2", "--gpu-power-cap=500")
    assert ran.told[1:]
    assert all("in maintenance" in line for line in ran.told[1:])
    wait_until(lambda: not gpus.has_clients("n1"), "the agent to let go again")
    budget.has(n1=[1000, 300], n2=600)

    # Only the last setting counts, and only if it is lower.
    gpus.set("n1", 1, limit_w=800)
    ended = budget.do("maintenance end -n n1")
    assert "GPU 1 has a site limit of 800 W" in ended["node_statuses"]["n1"]["diag_msg"]
    budget.settles(n1=IDLE_W, n2=1000)
    assert (site_limits(budget), stages(budget)) == ([900, 800], [])
    assert "610.1" in budget.attempt("gpu n1:0").stdout
    events = budget.attempt("events").stdout
    assert "put n1 into maintenance" in events
    assert "went from 1000 W to 800 W" in events


def test_a_deep_cut_suspends_it_and_a_broken_node_is_handed_over(start_cluster):
    budget = Budget(cluster := start_cluster(**budget_setup()))
    gpus = cluster.gpus
    budget.start_job("n2")
    gpus.inject("n1", Fault.ignored_writes(), gpu=0)
    assert "not wholly as found: GPU 0" in budget.refused("maintenance start -n n1")
    assert not gpus.has_clients("n1")
    gpus.clear_faults()
    gpus.set("n1", 1, limit_w=1000, persistence=True)

    since = len(gpus.events())
    cut = budget.do("domain set rack --limit 2kW")
    assert "suspends the maintenance of n1" in cut["status"]["diag_msg"]
    budget.settles(n1=IDLE_W, n2=700)
    assert not overloads(gpus.events(), one_rack(2000), since=since)
    assert (stages(budget), budget.status()["healthy"]) == ([("n1", "suspended")], False)
    # The limit that could not be put back was gpupower's own, and not the engineer's.
    assert site_limits(budget) == [1000, 1000]
    budget.do("domain reset rack")
    budget.settles(n1=1000, n2=600)
    wait_until(lambda: not gpus.has_clients("n1"), "the agent to let go")

    cluster.agents["n1"].stop()
    gpus.reboot("n1")
    shutil.rmtree(cluster.state / "n1")
    budget.attempt("maintenance start -n n1 --for 1s")
    wait_until(lambda: not stages(budget), "its time to be up")
    budget.has(n1=1000, n2=600)
    cluster.agents["n1"].start()
    budget.settles(n1=IDLE_W, n2=1000)


def test_without_an_agent_the_hooks_leave_the_node_alone(start_cluster):
    budget = Budget(cluster := start_cluster(**budget_setup(server='silent_after = "3s"')))
    budget.start_job("n2")
    cluster.agents["n1"].stop()
    budget.wait_status(lambda status: status["silent"], "the node to fall silent")
    assert "no agent is reporting" in budget.refused("maintenance start -n n1")
    budget.has(n1=IDLE_W, n2=600)

    job = budget.start_job("n1", "--gpu-power-cap=500")
    budget.has(n1=1000, n2=600)
    assert "in maintenance" in budget.reason(job)
    cluster.gpus.set("n1", 0, limit_w=700, persistence=True)
    cluster.end_job(job)
    budget.attempt("maintenance end -n n1")
    budget.has(n1=[700, 1000], n2=600)
    budget.start_job("n1", "--gpu-power-cap=500")
    budget.settles(n1=500, n2=1000)

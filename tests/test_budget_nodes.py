"""The budget when nodes drift, reboot, change or fall silent, and when the database goes back."""

import shutil
import signal
import sqlite3
from contextlib import closing

import pytest

from rig import Fault, Gpu, Node, uniform_nodes, wait_until
from rig.budget import IDLE_W, URGENT, Budget, budget_setup, one_rack


@pytest.fixture
def budget(start_cluster):
    return Budget(start_cluster(**budget_setup()))


def charge(status):
    return status["domains"][0]["charge_w"]


def test_the_agent_reports_and_repairs_drift_reboots_and_a_swapped_tray(budget):
    cluster, gpus = budget.cluster, budget.cluster.gpus
    budget.start_job("n1", "--gpu-power-profile=max-q")
    budget.activate("team", "n2")
    budget.has(n1=600, n2=1000)
    gpus.set("n2", 0, demand_w=400)
    budget.wait_status(lambda status: status["domains"][0]["draw_w"] == 2764, "the new draw")

    gpus.set("n1", 0, profiles=[])
    wait_until(lambda: gpus.on("n1")[0].enforced_profiles == ["MAX_Q"], "the profile's repair")
    gpus.set("n1", 1, limit_w=1000)
    budget.settles(n1=600, n2=1000)

    budget.do("rg update --resource-group team --policy-bundle MaxQ")
    budget.settles(n1=750, n2=850)
    cluster.reboot("n2")
    budget.settles(n1=750, n2=850)

    cluster.agents["n2"].kill()
    gpus.install(Node("n2", [Gpu("H100")] * 2))
    cluster.agents["n2"].start()
    budget.settles(n1=850, n2=595)
    listed = budget.do("gpus -n n2")["gpus"]
    assert [it["uuid"] for it in listed] == [gpu.uuid for gpu in gpus.on("n2")]
    budget.wait_status(lambda it: it["healthy"] and charge(it) == 3090, "the new tray's charge")


def test_an_excess_that_cannot_be_lowered_is_taken_from_the_others(start_cluster):
    budget = Budget(start_cluster(**budget_setup(one_rack(2800), 'lower_deadline = "2s"')))
    gpus = budget.cluster.gpus
    budget.start_job("n1")
    gpus.inject("n2", Fault.no_permission())
    for index in (0, 1):
        gpus.set("n2", index, limit_w=1000)
    budget.settles(n1=300, n2=1000)
    status = budget.wait_status(lambda status: not status["over_limit"], "the excess to go")
    assert status["starved"]
    assert {fault["nodes"] for fault in status["faults"]} == {"n2"}
    gpus.clear_faults()
    budget.settles(n1=1000, n2=IDLE_W)


def test_a_lost_gpu_keeps_its_charge(budget):
    first = budget.start_job("n1")
    budget.cluster.gpus.inject("n1", Fault.lost_gpu(), gpu=0)
    budget.wait_status(lambda status: status["faults"], "the lost GPU to show")
    budget.cluster.end_job(first)
    budget.wait_status(lambda status: charge(status) == 1800, "the other GPU's release")
    budget.start_job("n2")
    budget.has(n1=[1000, IDLE_W], n2=1000)


@pytest.mark.parametrize(
    ("entry", "limit_w"),
    [
        pytest.param(one_rack(3400, more='max_load = "1.9kW"'), 700, id="its max_load"),
        pytest.param(one_rack(3400), 600, id="its peer's maximum"),
    ],
)
def test_a_node_that_never_reported_is_charged(start_cluster, entry, limit_w):
    setup = budget_setup(entry, nodes=uniform_nodes(1, gpus=2), agents=False)
    budget = Budget(start_cluster(**setup))
    budget.cluster.agents["n1"].start()
    budget.settles(n1=IDLE_W)
    budget.start_job("n1")
    budget.settles(n1=limit_w)
    assert [it["nodes"] for it in budget.status()["silent"]] == ["n2"]


def test_a_node_that_never_reported_is_not_taken_for_a_smaller_neighbour(start_cluster):
    nodes = [Node("n1", [Gpu("H100")] * 2), Node("n2", [Gpu("B200")] * 2)]
    budget = Budget(start_cluster(**budget_setup(one_rack(4000), nodes=nodes, agents=False)))
    budget.cluster.agents["n1"].start()
    budget.settles(n1=IDLE_W)
    budget.start_job("n1")
    # The base loads take 200 W, and each of n2's GPUs counts as the largest on sale.
    budget.settles(n1=(4000 - 200 - 2 * 1400) // 2)


def test_a_node_of_unknown_load_blocks_raises_until_it_is_forgotten(start_cluster):
    ghost = '[[nodes]]\nnames = "ghost"\nparents = ["rack"]'
    budget = Budget(start_cluster(**budget_setup(one_rack(3400, more=ghost), agents=False)))
    for agent in budget.cluster.agents.values():
        agent.start()
    budget.settles(n1=IDLE_W, n2=IDLE_W)
    job = budget.start_job("n1")
    budget.has(n1=IDLE_W)
    assert budget.do(f"job {job}")["starved"]
    text = budget.refused("status")
    assert "ghost" in text
    assert "max_load" in text
    budget.do("node forget ghost")
    budget.settles(n1=1000)


@pytest.mark.parametrize("way", ["forgotten", "powered down"])
def test_a_silent_node_keeps_its_charge_until_it_is_known_to_be_gone(start_cluster, way):
    setup = budget_setup(server='silent_after = "3s"\nreconcile_interval = "1s"')
    setup["slurm_conf"] += """
        SuspendProgram=/bin/true
        ResumeProgram=/bin/true
        SuspendTime=3600
        SuspendTimeout=1
    """
    budget = Budget(start_cluster(**setup))
    cluster = budget.cluster
    budget.activate("team", "n2")
    budget.start_job("n1")
    budget.has(n1=600, n2=1000)

    cluster.agents["n2"].kill()
    status = budget.wait_status(lambda status: status["silent"], "n2 to count as silent")
    assert (status["silent"][0]["nodes"], charge(status)) == ("n2", 3400)
    cluster.server.restart()
    budget.wait_status(lambda it: [s["nodes"] for s in it["silent"]] == ["n2"], "n1 to report")
    assert charge(budget.status()) == 3400
    budget.has(n1=600, n2=1000)

    # Without its GPUs the node draws nothing in the replay either.
    cluster.gpus.install(Node("n2", []))
    if way == "forgotten":
        budget.do("node forget n2")
    else:
        cluster.slurmd["n2"].stop()
        cluster.run("scontrol", "update", "nodename=n2", "state=power_down")
    budget.settles(n1=1000)

    cluster.gpus.install(Node("n2", [Gpu()] * 2))
    cluster.agents["n2"].start()
    budget.settles(n1=600, n2=1000)


def test_forgetting_a_node_that_still_reports_gives_none_of_its_watts_away(budget):
    budget.start_job("n2", URGENT)
    budget.start_job("n1")
    budget.has(n1=600, n2=1000)
    budget.attempt("node forget n2")
    budget.wait_status(lambda status: status["gpus_in_use"] == 4, "n2 to count again")
    budget.settles(n1=600, n2=1000)


def copy_database(source, target):
    target.mkdir(exist_ok=True)
    for stale in target.glob("gpupowerd.db*"):
        stale.unlink()
    for file in source.glob("gpupowerd.db*"):
        shutil.copy(file, target)


def test_a_database_that_is_restored_continues_above_the_nodes(budget):
    cluster = budget.cluster
    backup = cluster.work / "backup"
    cluster.server.stop()
    copy_database(cluster.state, backup)
    cluster.server.start()
    urgent = budget.start_job("n2", URGENT)
    budget.start_job("n1")
    budget.settles(n1=600, n2=1000)

    # The copy has n2 idle, and n2 cannot say otherwise yet.
    cluster.server.kill()
    cluster.freeze_agent("n2")
    copy_database(backup, cluster.state)
    cluster.server.start()
    budget.wait_status(
        lambda status: any("rack" in it["reason"] for it in status["throttled"]),
        "n1's job to be fitted beside a full n2",
    )
    budget.settles(n1=600, n2=1000)

    cluster.agents["n2"].process.send_signal(signal.SIGCONT)
    wait_until(lambda: len(budget.groups()) == 2, "both jobs' groups")
    cluster.end_job(urgent)
    budget.settles(n1=1000, n2=IDLE_W)


def test_a_restored_database_is_noticed_though_the_only_node_that_changed_is_silent(budget):
    cluster = budget.cluster
    backup = cluster.work / "backup"
    backup.mkdir()
    with (
        closing(sqlite3.connect(cluster.state / "gpupowerd.db")) as live,
        closing(sqlite3.connect(backup / "gpupowerd.db")) as copy,
    ):
        live.backup(copy)
    budget.start_job("n2")
    cluster.agents["n2"].kill()
    cluster.server.kill()
    copy_database(backup, cluster.state)
    cluster.server.start()
    budget.start_job("n1")
    budget.settles(n1=600, n2=1000)

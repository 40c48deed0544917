"""What an admin does to run a site: cuts, modes, restores, reloads and the log of them."""

import pytest

from rig import wait_until
from rig.budget import IDLE_W, URGENT, Budget, budget_setup, one_rack
from rig.replay import overloads


@pytest.fixture
def budget(start_cluster):
    return Budget(start_cluster(**budget_setup()))


@pytest.fixture
def busy(budget):
    """An important job on n1 at its target, and job 2 throttled on n2."""
    budget.start_job("n1", URGENT)
    budget.start_job("n2")
    budget.has(n1=1000, n2=600)
    return budget


def test_a_cut_takes_from_the_least_important_first_and_survives_a_restart(busy):
    cluster = busy.cluster
    losses = busy.do("domain set rack --limit 75% --dry-run")["losses"]
    assert {it["group"]: it["lost_w"] for it in losses} == {"slurm-1": 650, "slurm-2": 200}
    busy.has(n1=1000, n2=600)

    busy.do("domain set rack --limit 75%")
    busy.has(n1=675, n2=500)
    mark = len(cluster.gpus.events())
    cluster.server.restart()
    assert busy.status()["domains"][0]["limit_w"] == 2550
    assert "2550 W" in busy.attempt("topology show").stdout
    cluster.end_job(1)
    busy.settles(n1=IDLE_W, n2=975)
    busy.start_job("n1", URGENT)
    busy.has(n1=675, n2=500)

    busy.do("domain set rack --limit 1.8kW")
    busy.has(n1=500, n2=300)
    assert "100 W are missing" in busy.refused("domain set rack --limit 900W")
    busy.has(n1=IDLE_W, n2=IDLE_W)
    assert "100 W over" in busy.refused("status")
    assert overloads(cluster.gpus.events(), busy.topology, {"rack": 2550}, since=mark) == []

    busy.do("domain reset rack")
    busy.has(n1=1000, n2=600)
    assert "rack" in busy.refused("domain set rakc --limit 50%")
    assert "3400 W" in busy.refused("domain set rack --limit 5kW")
    for bad in ("--limit 120%", "--limit much", "--limit 50% --for 2", "--limit 50% --at soon"):
        assert busy.attempt(f"domain set rack {bad}").returncode == 2


def test_a_scheduled_cut_starts_and_ends_by_itself(busy):
    busy.do("domain set rack --limit 50% --at +1h")
    busy.has(n1=1000, n2=600)
    # Lowering begins 15 s early. A restart within it lowers whichever node reports first by more.
    busy.do("domain set rack --limit 3kW --at +20s --for 1s")
    busy.cluster.server.restart()

    def limits():
        return [limit for limit, _ in busy.timeline(1)]

    wait_until(lambda: len(limits()) >= 3, "the cut to come and go")
    busy.settles(n1=1000, n2=600)
    assert limits() == [1000, 900, 1000]
    assert len(busy.status()["cuts"]) == 1
    busy.do("domain reset rack")
    assert busy.status()["cuts"] == []


def test_observe_records_what_would_be_done_and_writes_nothing(start_cluster):
    budget = Budget(start_cluster(**budget_setup(agents=False)))
    cluster = budget.cluster
    budget.do("mode observe")
    for agent in cluster.agents.values():
        agent.start()
    budget.wait_status(lambda status: not status["silent"], "the agents")
    budget.start_job("n1", URGENT, "--gpu-power-profile=max-p")
    job = budget.start_job("n2")
    assert "would be 600 W" in budget.attempt(f"job {job} --timeline").stdout
    assert budget.do(f"job {job}")["gpus"][0]["limit_w"] == 1000
    assert "observe" in budget.attempt("status").stdout
    assert cluster.gpus.writes() == []

    budget.attempt("mode enforce -n n2")
    budget.has(n1=1000, n2=600)
    assert {write.node for write in cluster.gpus.writes()} == {"n2"}
    budget.do("mode enforce")
    assert cluster.gpus.on("n1")[0].enforced_profiles == ["MAX_P"]


def test_a_paused_node_is_left_alone_and_still_charged(budget):
    cluster = budget.cluster
    first = budget.start_job("n1")
    budget.do("mode pause -n n1")
    cluster.server.restart()
    cluster.end_job(first)
    budget.start_job("n2", URGENT)
    budget.settles(n1=1000, n2=600)
    assert budget.status()["node_modes"] == {"pause": "n1"}
    budget.do("mode enforce -n n1")
    budget.settles(n1=IDLE_W, n2=1000)
    assert "n9" in budget.refused("mode pause -n n9")


def test_restore_puts_every_gpu_back_as_found_until_enforcement_resumes(budget):
    cluster = budget.cluster
    settings = ["limit_w", "requested_profiles", "persistence"]
    job = budget.start_job("n1", "--gpu-power-profile=max-q")
    budget.activate("team", "n2:0", "--workload-profile-ids 3")
    budget.do("restore --all")
    assert cluster.gpus.changes(settings) == []
    budget.excuse_raises()

    written = len(cluster.gpus.writes())
    cluster.server.restart()
    cluster.agents["n2"].restart()
    cluster.end_job(job)
    budget.start_job("n1", "--gpu-power-cap=500")
    assert len(cluster.gpus.writes()) == written
    budget.do("mode enforce")
    budget.has(n1=500, n2=[1000, IDLE_W])
    budget.do("rg delete --resource-group team")


def test_a_reload_applies_at_once_and_a_bad_one_keeps_the_old_topology(busy):
    cluster = busy.cluster
    file = cluster.etc / "gpupower/topology.toml"
    file.write_text(busy.topology.replace('["rack"]', '["rakc"]'))
    text = busy.refused("topology reload")
    assert "topology.toml" in text
    assert "rakc" in text
    file.write_text("")
    busy.refused("topology reload")
    cluster.server.restart()
    assert busy.status()["domains"][0]["limit_w"] == 3400
    for command in ("status", "doctor"):
        assert "the topology has no nodes" in busy.refused(command)
    busy.has(n1=1000, n2=600)

    file.write_text(one_rack(3000))
    busy.do("topology reload")
    busy.settles(n1=900, n2=500)

    # A node that leaves the budget gets its own limits back.
    busy.topology = one_rack(3000, "n1")
    file.write_text(busy.topology)
    assert "leaves out n2" in busy.refused("topology reload")
    busy.do("topology reload --force")
    busy.settles(n1=1000, n2=1000)
    cluster.end_job(2)
    assert [gpu.persistence for gpu in cluster.gpus.on("n2")] == [False, False]


def test_a_cut_and_a_restore_name_the_node_that_does_not_answer(start_cluster):
    budget = Budget(start_cluster(**budget_setup(server='silent_after = "3s"')))
    budget.start_job("n1")
    budget.start_job("n2")
    budget.cluster.agents["n2"].kill()
    assert "n2: FAILED" in budget.refused("domain set rack --limit 3000")
    budget.settles(n1=600, n2=800)
    assert "n2: FAILED" in budget.refused("restore --all")
    assert budget.limits("n1") == [1000, 1000]


def test_only_admins_change_things_and_events_name_them(start_cluster):
    budget = Budget(start_cluster(**budget_setup(server='admins = ["bob"]')))
    changes = [
        "rg create --resource-group team",
        "rg add --resource-group team --entities n1",
        "rg activate --resource-group team",
        "gpu-policy --node n1=500,600",
        "rg delete --resource-group team",
        "domain set rack --limit 80%",
        "domain reset rack",
        "mode pause",
        "restore --all",
        "node forget n2",
    ]
    for line in [*changes, "topology reload"]:
        assert "permission denied" in budget.refused(line, "alice")
    for line in ("status", "rg list", "topology show", "events", "gpus"):
        assert budget.attempt(line, "alice").returncode == 0
    budget.has(n1=IDLE_W, n2=IDLE_W)

    for line in changes[:-1]:
        assert budget.attempt(line, "bob").returncode == 0, line
    budget.cluster.server.restart()
    events = [it for it in budget.do("events")["events"] if it["who"] != "gpupowerd"]
    assert [it["who"] for it in events] == ["bob"] * len(changes[:-1])
    assert [it["at_ms"] for it in events] == sorted(it["at_ms"] for it in events)
    assert "2720 W" in events[5]["what"]

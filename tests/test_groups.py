"""Resource groups that admins make, with dpsctl's commands."""

import json

import pytest

from rig import Fault, Gpu, Node, uniform_nodes, wait_until
from rig.budget import IDLE_W, URGENT, Budget, budget_setup, one_rack

TWO_RACKS = """
[[domain]]
name = "rack1"
limit = "2kW"
[[domain]]
name = "rack2"
limit = "2.2kW"
[[nodes]]
names = "n1"
parents = ["rack1"]
base_load = "100W"
[[nodes]]
names = "n2"
parents = ["rack2"]
base_load = "100W"
"""


@pytest.fixture
def budget(start_cluster):
    return Budget(start_cluster(**budget_setup()))


def test_the_lines_of_the_dps_manual_work_unchanged(start_cluster):
    nodes = [Node(f"node00{number}", [Gpu("H100")] * 8) for number in range(1, 6)]
    budget = Budget(start_cluster(**budget_setup(one_rack(26150, "node[001-005]"), nodes=nodes)))
    uneven = [500, 550, 600, 700, 650, 700, 550, 600]

    def dpsctl(line):
        result = budget.attempt(f"-o json {line}")
        assert result.returncode == 0, result
        answer = json.loads(result.stdout)
        assert answer["status"]["ok"] is True
        assert isinstance(answer["status"]["diag_msg"], str)
        return answer

    group = "--resource-group ml-training-job"
    dpsctl(f"resource-group create {group} --external-id 12345 --policy-bundle MaxP")
    dpsctl(f"resource-group add {group} --entities node001,node002,node003")
    budget.has(node001=IDLE_W)
    expected = {
        "group_name": "ml-training-job",
        "external_id": 12345,
        "activation_status": "inactive",
        "policy_name": "",
        "resource_names": ["node001", "node002", "node003"],
        "prs_enabled": True,
        "dpm_enable": True,
        "priority": 0,
        "policy_bundle": "MaxP",
    }
    assert budget.groups()["ml-training-job"].items() >= expected.items()

    statuses = dpsctl(f"resource-group activate {group}")["node_statuses"]
    assert [node for node, it in statuses.items() if it["ok"]] == expected["resource_names"]
    budget.has(node001=700, node002=700, node003=700, node004=IDLE_W)
    assert budget.groups()["ml-training-job"]["activation_status"] == "active"
    status = budget.do(f"resource-group status {group} --operation-type activate")
    assert status["completed"]
    assert status["Status"]["Activate"]["status"]["ok"]

    results = dpsctl('gpu-policy --node "node001=500,550,600,700,650,700,550,600"')["results"]
    assert [it["set_limit"] for it in results] == uneven
    budget.has(node001=uneven, node002=700)
    dpsctl(f"resource-group add {group} --entities node004 --strict-policy")
    budget.has(node001=uneven, node004=700)
    dpsctl(f"resource-group add {group} --entities node005 --allow-reprovision=false")
    budget.has(node001=uneven, node002=700, node003=700, node004=700, node005=500)
    dpsctl(f"resource-group remove {group} --entities node004,node005")
    budget.has(node001=uneven, node004=IDLE_W, node005=IDLE_W)
    dpsctl(f"resource-group delete {group}")
    budget.has(**dict.fromkeys(budget.cluster.nodes, IDLE_W))
    assert budget.groups() == {}


def test_groups_take_watts_by_priority_and_on_the_terms_given(budget):
    budget.activate("old", "n1", "--priority 5")
    budget.group("new", "n2", "--priority 5")
    activate = "rg activate --resource-group new"
    before = len(budget.cluster.gpus.writes())

    losses = budget.do(f"{activate} --dry-run")["losses"]
    assert losses == [{"group": "old", "gpus": 2, "lost_w": 400}]
    assert "400 W" in budget.attempt(f"{activate} --dry-run").stdout
    assert "400 W are missing" in budget.refused(f"{activate} --strict-policy")
    assert budget.groups()["new"]["activation_status"] == "inactive"
    assert len(budget.cluster.gpus.writes()) == before

    budget.do(f"{activate} --allow-reprovision=false")
    budget.has(n1=1000, n2=600)
    update = "rg update --resource-group new"
    budget.do(f"{update} --priority 5")
    budget.has(n1=800, n2=800)
    budget.refused(f"{update} --priority 4 --allow-reprovision=false")
    assert budget.groups()["new"]["priority"] == 5
    budget.do(f"{update} --priority 4 --strict-policy")
    budget.has(n1=600, n2=1000)
    budget.do(f"{update} --priority 6")
    budget.settles(n1=1000, n2=600)
    budget.do("rg delete --resource-group old")
    budget.settles(n1=IDLE_W, n2=1000)


def test_floors_are_taken_from_anyone_unless_reprovisioning_is_off(start_cluster):
    budget = Budget(start_cluster(**budget_setup(one_rack(2800))))
    budget.activate("important", "n1")
    budget.group("minor", "n2", "--priority 9")
    assert "important" in budget.refused(
        "rg activate --resource-group minor --allow-reprovision=false"
    )
    budget.has(n1=1000, n2=IDLE_W)
    budget.do("rg activate --resource-group minor")
    budget.has(n1=800, n2=500)

    budget.do("rg remove --resource-group minor --entities n2:1")
    budget.do("domain set rack --limit 2000")
    text = budget.refused("rg add --resource-group minor --entities n2:1")
    assert "rack" in text
    assert "200 W" in text
    budget.settles(n1=550, n2=[500, IDLE_W])


def test_a_group_that_came_without_reprovisioning_keeps_its_priority(start_cluster):
    setup = budget_setup(one_rack(4900, "n[1-3]"), nodes=uniform_nodes(3, gpus=2))
    budget = Budget(start_cluster(**setup))
    budget.activate("first", "n1,n3:0")
    budget.group("polite", "n2")
    budget.do("rg activate --resource-group polite --allow-reprovision=false")
    budget.has(n1=1000, n2=700, n3=[1000, IDLE_W])
    # The newcomer may have its floor, and nothing above it from a more important group.
    budget.activate("minor", "n3:1", "--priority 9")
    assert budget.limits("n3")[1] == 500
    budget.check_raises()


def test_entities_profiles_and_flags(budget):
    gpus = budget.cluster.gpus
    options = "--workload-profile-ids 4,10 --prs-enabled=false --policy-bundle MaxQ"
    budget.activate("part", "n[1-2]:0", options)
    budget.has(n1=[850, IDLE_W], n2=[850, IDLE_W])
    assert [gpu.enforced_profiles for gpu in gpus.on("n1")] == [["MAX_Q", "LLM_TRAINING"], []]
    listed = budget.groups()["part"]
    assert (listed["prs_enabled"], listed["workload_profile_ids"]) == (False, [4, 10])
    assert [gpu["group"] for gpu in budget.do("gpus -n n1")["gpus"]] == ["part", None]

    budget.do("rg update --resource-group part --workload-profile-ids 3")
    assert gpus.on("n2")[0].enforced_profiles == ["MAX_P"]
    budget.do("rg add --resource-group part --entities n1:0-1")
    budget.has(n1=850)

    assert "already exists" in budget.refused("rg create --resource-group part")
    assert "already active" in budget.refused("rg activate --resource-group part")
    assert "not found" in budget.refused("rg delete --resource-group other")
    assert "MaxQ" in budget.refused("rg create --resource-group other --policy-bundle Max")
    budget.group("other", "n2")
    assert "part" in budget.refused("rg activate --resource-group other")
    for bad in ("add --entities n1:x", "add --entities n[1-", "update --workload-profile-ids 2"):
        assert budget.attempt(f"rg {bad} --resource-group part").returncode == 2

    budget.cluster.server.restart()
    assert budget.groups()["part"]["gpus"] == {"n1": [0, 1], "n2": [0]}
    budget.do("rg delete --resource-group part")
    budget.has(n1=IDLE_W, n2=IDLE_W)
    assert not any(gpu.requested_profiles for gpu in gpus.all())


def test_one_failed_node_does_not_hide_the_others(start_cluster):
    budget = Budget(start_cluster(**budget_setup(one_rack(5000))))
    gpus = budget.cluster.gpus
    budget.do("rg create --resource-group team")
    budget.do("rg activate --resource-group team")
    gpus.inject("n2", Fault.no_permission())

    add = "rg add --resource-group team --json --entities"
    strict = json.loads(budget.refused(f"{add} n1,n2 --strict-policy"))
    assert not strict["status"]["ok"]
    assert budget.groups()["team"]["resource_names"] == []
    # A strict change that fails has changed nothing by the time that its command returns.
    budget.has(n1=IDLE_W, n2=IDLE_W)

    statuses = json.loads(budget.refused(f"{add} n1,n2,n9"))["node_statuses"]
    assert {node: it["ok"] for node, it in statuses.items()} == {
        "n1": True,
        "n2": False,
        "n9": False,
    }
    assert "permission" in statuses["n2"]["diag_msg"].lower()
    budget.has(n1=1000, n2=IDLE_W)
    gpus.clear_faults()
    budget.settles(n2=1000)


def test_members_cannot_change_while_a_group_is_between_phases(start_cluster):
    budget = Budget(start_cluster(**budget_setup(server='lower_deadline = "60s"')))
    gpus = budget.cluster.gpus
    budget.group("team", "n1")
    for verb, phase, then in [
        ("activate", "activating", ["active"]),
        ("delete", "deactivating", []),
    ]:
        gpus.inject("n1", Fault.hang().on("SetPowerManagementLimit"))
        assert not budget.do(f"rg {verb} --resource-group team --async")["completed"]
        assert phase in budget.refused("rg add --resource-group team --entities n2")
        budget.cluster.server.restart()
        assert phase in budget.refused("rg remove --resource-group team --entities n1")
        gpus.clear_faults()
        wait_until(
            lambda then=then: [it["activation_status"] for it in budget.groups().values()] == then,
            f"the end of {phase}",
        )
    budget.has(n1=IDLE_W, n2=IDLE_W)


def test_a_shared_budget_moves_between_nodes_and_an_unshared_one_does_not(start_cluster):
    budget = Budget(start_cluster(**budget_setup(TWO_RACKS)))
    assert "active" in budget.refused("gpu-policy --node n1=500,500")
    budget.activate("team", "n[1-2]", "--policy-bundle MaxQ")
    assert "2 GPUs" in budget.refused("gpu-policy --node n1=500")

    budget.do("gpu-policy --node n1=700,700 --node n2=1000,1000 --dry-run")
    budget.has(n1=850, n2=850)
    budget.do("gpu-policy --node n1=700,700 --node n2=1000,1000")
    budget.has(n1=700, n2=1000)
    # The group's budget comes first, so this is fitted to it, and never reaches rack1's limit.
    results = budget.do("gpu-policy --node n1=1000,1000")["results"]
    assert [it["set_limit"] for it in results] == [700, 700]

    text = budget.refused("gpu-policy --node n1=1000,1000 --node n2=700,700")
    assert "shared-GPU update violates topology constraint at device:rack1" in text
    assert "100 W" in text
    budget.has(n1=700, n2=1000)

    budget.do("rg delete --resource-group team")
    budget.activate("apart", "n[1-2]", "--policy-bundle MaxQ --shared-gpu-enable=false")
    budget.do("gpu-policy --node n1=1000,700 --node n2=500,500")
    budget.do("gpu-policy --node n1=600,600 --node n2=1000,1000")
    budget.has(n1=600, n2=850)
    budget.do("domain set rack1 --limit 1500")
    assert "response violates topology constraints" in budget.refused(
        "gpu-policy --node n1=800,800"
    )


@pytest.mark.parametrize("change", ["remove --entities n1", "update --shared-gpu-enable=false"])
def test_spread_limits_never_outgrow_the_group_s_budget(start_cluster, change):
    budget = Budget(start_cluster(**budget_setup(TWO_RACKS)))
    budget.activate("team", "n[1-2]", "--policy-bundle MaxQ")
    budget.do("gpu-policy --node n1=700,700 --node n2=1000,1000")
    budget.do(f"rg {change} --resource-group team")
    budget.settles(n2=850)


def test_a_slurm_job_runs_within_the_grant_of_an_admin_s_group(budget):
    cluster = budget.cluster
    budget.activate("team", "n1", "--policy-bundle MaxQ")
    job = budget.start_job("n1", URGENT, "--gpu-power-profile=max-p")
    budget.has(n1=850)
    assert [gpu["limit_w"] for gpu in budget.do(f"job {job}")["gpus"]] == [850, 850]
    assert "Slurm job" in budget.refused(f"rg delete --resource-group slurm-{job}")
    cluster.end_job(job)
    budget.has(n1=850)

    strict = ["srun", "-wn1", "--gres=gpu:2", "--gpu-power-strict", "true"]
    refused = cluster.run(*strict, user="alice", check=False)
    assert refused.returncode != 0
    assert "team" in refused.stderr

    job = budget.start_job("n1", "--gpu-power-cap=600")
    budget.has(n1=600)
    cluster.end_job(job)
    budget.settles(n1=850)
    budget.start_job("n1")
    budget.do("rg delete --resource-group team")
    budget.has(n1=1000)


def test_a_group_works_without_a_topology_and_leaves_its_gpus_as_found(start_cluster):
    cluster = start_cluster(nodes=uniform_nodes(1, gpus=2), agents=True)
    wait_until(lambda: cluster.gpupower("gpus")["gpus"], "the agent's first report")
    for verb in (["create", "--policy-bundle=MaxQ"], ["add", "--entities=n1"], ["activate"]):
        cluster.gpupower("rg", *verb, "--resource-group=team")
    cluster.gpupower("gpu-policy", "--node", "n1=900,500")
    assert [gpu.limit_w for gpu in cluster.gpus.on("n1")] == [900, 500]
    cluster.gpupower("rg", "delete", "--resource-group=team")
    assert cluster.gpus.changes(["limit_w", "persistence"]) == []

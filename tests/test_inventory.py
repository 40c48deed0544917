"""`gpupower gpus`, `gpu`, `assign` and `unassign`."""

import json

from rig import Gpu, Node, wait_until
from rig.budget import IDLE_W, Budget, budget_setup, one_rack

SPLIT = Gpu("A100", minor=0, slices=["3g.20gb"] * 2)
MIXED = Node("n1", [Gpu("H100", minor=1), SPLIT], gres="gpu:3g.20gb:2,gpu:h100:1")
MIXED_GRES = """
    NodeName=n1 Name=gpu Type=3g.20gb MultipleFiles=/dev/nvidia0,/dev/nvidia-caps/nvidia-cap[12-13]
    NodeName=n1 Name=gpu Type=3g.20gb MultipleFiles=/dev/nvidia0,/dev/nvidia-caps/nvidia-cap[21-22]
    NodeName=n1 Name=gpu Type=h100 File=/dev/nvidia1
"""
QUICK_AGENTS = '[server]\nsilent_after = "4s"\n[agent]\ninterval = "1s"'


def attempt(cluster, line, user="root"):
    return cluster.run("gpupower", *line.split(), user=user, check=False)


def refusal(cluster, line, status=1, user="root"):
    result = attempt(cluster, line, user)
    assert result.returncode == status, result
    return result.stderr


def listed(cluster, *options):
    gpus = cluster.gpupower("gpus", *options)["gpus"]
    return " ".join(f"{gpu['node']}:{gpu['index']}" for gpu in gpus)


def totals(cluster, *options):
    """GPUs and partitions as (assigned, unassigned), then the two kinds of assignments."""
    summary = cluster.gpupower("gpus", "--summary", *options)
    tallies = [summary["gpus"], summary["partitions"]]
    assert all(it["total"] == it["assigned"] + it["unassigned"] for it in tallies)
    kinds = summary["assignments"]["whole_gpu"], summary["assignments"]["partition"]
    return [*((it["assigned"], it["unassigned"]) for it in tallies), kinds]


def test_the_inventory_follows_jobs_and_assignments(start_cluster):
    cluster = start_cluster(
        nodes=[MIXED, Node("n2", [Gpu("L40S")] * 2), Node("n3", [])],
        gres_conf=MIXED_GRES + "NodeName=n2 Name=gpu Type=l40s File=/dev/nvidia[0-1]",
        gpupower_toml=QUICK_AGENTS,
        agents=True,
    )
    wait_until(lambda: attempt(cluster, "gpus -n n3").returncode == 0, "n3 to report")
    wait_until(lambda: totals(cluster) == [(0, 4), (0, 2), (0, 0)], "the GPUs to be reported")
    assert listed(cluster, "--model", "h100") == "n1:0"
    assert listed(cluster, "--model", "NVIDIA A100,l40s") == "n1:1 n2:0 n2:1"
    assert listed(cluster, "--model", "l4") == ""
    assert listed(cluster, "--node", "n2", "--state", "unassigned") == "n2:0 n2:1"
    assert listed(cluster, "--state", "partitioned") == "n1:1"
    assert "write assigned, unassigned" in refusal(cluster, "gpus --state busy", 2)

    job = cluster.start_job("--gres=gpu:3g.20gb:1", "--job-name=two\nlines")
    for group in ("lab", "other"):
        cluster.gpupower("resource-group", "create", "--resource-group", group, "--external-id=1")
    lab, other = "assign --resource-group lab --node", "assign --resource-group other --node"
    assert "permission denied" in refusal(cluster, f"{lab} n1", user="alice")
    given = cluster.gpupower(*f"{lab} n1 --partition".split())
    card = cluster.gpus.on("n1")[1]
    assert (given["index"], given["partition_index"], given["uuid"]) == (1, 1, card.slice_uuids[1])
    assert cluster.gpupower(*f"{lab} n1".split())["index"] == 0
    assert "no such partition that is free" in refusal(cluster, f"{other} n1 --partition")
    assert "no such whole GPU that is free" in refusal(cluster, f"{other} n1")
    cluster.gpupower("resource-group", "add", "--resource-group", "other", "--entities", "n1:1")
    activation = "resource-group activate --resource-group other --sync"
    assert "assigned to resource group lab" in refusal(cluster, activation)

    cluster.server.restart()
    assert totals(cluster) == [(2, 2), (2, 0), (1, 2)]
    assert totals(cluster, "--model", "l40s") == [(0, 2), (0, 0), (0, 0)]
    assert listed(cluster, "--state", "assigned") == "n1:0 n1:1"
    text = " ".join(attempt(cluster, "gpus --summary").stdout.split())
    assert "GPUs 4 2 2 MIG partitions 2 2 0 Whole-GPU assignments: 1 Partition" in text

    wait_until(lambda: cluster.gpupower("gpu", "n1:1")["mig_mode"], "the agent's survey")
    cluster.run("scontrol", "suspend", str(job))
    gpu = cluster.gpupower("gpu", "n1:1")
    facts = ("name", "uuid", "manufacturer", "pci_bus_id", "driver", "assignment")
    expected = [card.name, card.uuid, "NVIDIA", "00000000:24:00.0", MIXED.driver, "partitions"]
    assert [gpu[key] for key in facts] == expected
    workloads = [(it["job_id"], it["user"], it["state"]) for it in gpu["workloads"]]
    assert workloads == [(job, "alice", "SUSPENDED"), (None, None, "inactive")]
    keys = ("memory_mib", "encoders", "decoders", "jobs", "group")
    parts = [[part[key] for key in keys] for part in gpu["partitions"]]
    assert parts == [[19968, 0, 3, [job], None], [19968, 0, 3, [], "lab"]]
    cluster.run("scontrol", "resume", str(job))
    assert f"job {job} (two\\nlines) of alice, RUNNING" in attempt(cluster, "gpu n1:1").stdout
    for_bob = attempt(cluster, "gpu n1:1 --json", user="bob").stdout
    assert "alice" not in for_bob
    assert json.loads(for_bob)["workloads"][0]["job_id"] == job
    assert cluster.gpupower("gpu", "n1:0")["utilization_pct"] == 100

    assert cluster.gpupower("unassign", "--resource-group", "lab")["index"] == 0
    back = "unassign --resource-group lab --node n1 --partition"
    assert cluster.gpupower(*back.split())["uuid"] == card.slice_uuids[1]
    assert "has no such partition on n1" in refusal(cluster, back)
    cluster.end_job(job)
    wait_until(lambda: totals(cluster) == [(0, 4), (0, 2), (0, 0)], "the job's release")

    assert "such as n1:0" in refusal(cluster, "gpu n1", 2)
    assert "n1 has no GPU 7" in refusal(cluster, "gpu n1:7")
    assert "not found" in refusal(cluster, "assign --resource-group nobody --node n1")
    assert "unsupported model: NVIDIA L40S" in refusal(cluster, f"{lab} n2 --partition")
    for line in (f"{lab} n3", "gpu n3:0", "mig set --count 2 -n n3"):
        assert "n3: no GPUs were found. Install the NVIDIA driver" in refusal(cluster, line)
    assert "no GPUs were found" in attempt(cluster, "gpus -n n3").stdout
    cluster.run("scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=fans")
    assert "n2: the node is down in Slurm (fans)" in refusal(cluster, f"{lab} n2")
    cluster.run("scontrol", "update", "NodeName=n2", "State=RESUME")
    cluster.agents["n2"].kill()
    wait_until(lambda: listed(cluster, "--state", "down") == "n2:0 n2:1", "n2 to fall silent")
    for line in (f"{lab} n2", "mig set --count 2 -n n2"):
        assert "n2: the node is down, or its agent is not running" in refusal(cluster, line)
    shown = attempt(cluster, "gpu n2:0")
    assert (shown.returncode, "start `gpupower-hook agent`" in shown.stdout) == (1, True)


def test_an_active_group_gets_power_for_what_it_is_assigned(start_cluster):
    setup = budget_setup(one_rack(2000, "n1"), idle_w=100, nodes=[MIXED], gres_conf=MIXED_GRES)
    cluster = start_cluster(**{**setup, "agents": False})
    budget = Budget(cluster)
    cluster.agents["n1"].start()
    budget.settles(n1=[IDLE_W, 100])
    group = ("--resource-group", "lab")
    cluster.gpupower("resource-group", "create", *group, "--external-id=1", "--policy-bundle=MaxQ")
    cluster.gpupower("resource-group", "activate", *group, "--sync")
    cluster.gpupower("assign", *group, "--node", "n1")
    budget.has(n1=[595, 100])
    cluster.gpupower("assign", *group, "--node", "n1", "--partition")
    budget.has(n1=[595, 400])
    cluster.gpupower("unassign", *group, "--partition")
    budget.has(n1=[595, 100])
    cluster.gpupower("resource-group", "delete", *group)
    assert totals(cluster) == [(0, 2), (0, 2), (0, 0)]


def test_a_node_without_a_server_has_its_own_inventory(start_cluster):
    cluster = start_cluster(nodes=[MIXED], gres_conf=MIXED_GRES, server=False, agents=True)
    job = cluster.start_job("--gres=gpu:3g.20gb:1")
    assert totals(cluster) == [(1, 1), (1, 1), (0, 1)]
    assert listed(cluster, "--state", "unassigned", "--model", "h100") == "n1:0"

    def parts():
        gpu = cluster.gpupower("gpu", "n1:1", user="bob")
        return [(part["memory_mib"], part["jobs"]) for part in gpu["partitions"]]

    wait_until(lambda: parts() == [(19968, [job]), (19968, [])], "the agent's survey")
    assert "needs gpupowerd" in refusal(cluster, "mig set --count 2 --yes")

"""`gpupower budget`, which needs no file, and the way from there to a topology file."""

import signal

from rig import uniform_nodes, wait_until
from rig.budget import Budget, budget_setup, one_rack


def test_one_command_holds_every_node_until_a_file_takes_over(start_cluster):
    setup = budget_setup(
        server='reconcile_interval = "1s"', agents=False, nodes=uniform_nodes(3, 2)
    )
    cluster = start_cluster(**setup | {"topology": None})
    budget = Budget(cluster, topology=one_rack(4700, "n[1-3]"))
    for node in ("n1", "n2"):
        cluster.agents[node].start()
    wait_until(lambda: len(budget.do("gpus")["gpus"]) == 4, "two agents to report")
    budget.start_job("n1")
    budget.start_job("n2")

    assert "ipmitool" in budget.refused("budget set 4.7kW")
    assert "cannot be met" in budget.refused("budget set 4.7 --base-load 100W")
    assert "permission denied" in budget.refused("budget set 4.7kW --base-load 100W", user="alice")
    tried = budget.do("budget set 4.7kW --base-load 100W --dry-run")
    shown = tried["budget"]
    assert (shown["gpu_share_w"], shown["unreported"], shown["floors_fit"]) == (4400, "n3", True)
    assert [loss["lost_w"] for loss in tried["losses"]] == [800, 800]
    assert budget.do("budget show") == {"budget": None}
    budget.has(n1=1000, n2=1000)

    said = cluster.run("gpupower", "budget", "set", "4.7kW", "--base-load=100W").stdout
    assert said.index("leaves 4400 W for the GPUs") < said.index("Done")
    budget.has(n1=600, n2=600, n3=1000)
    cluster.agents["n3"].start()
    budget.settles(n1=1000, n2=1000, n3=200)
    budget.do("domain set cluster --limit 3900W")

    cluster.server.restart()
    budget.do("config reload")
    budget.do("topology reload")
    budget.wait_status(lambda status: status["healthy"], "the agents")
    assert budget.do("budget show")["budget"]["cut_to_w"] == 3900
    budget.settles(n1=800, n2=800)
    assert "gpupower budget unset" in budget.refused("topology remove")

    file, config = (cluster.etc / f"gpupower/{name}.toml" for name in ("topology", "gpupower"))
    start = cluster.run("gpupower", "topology", "init").stdout
    file.write_text(start.replace("4700W", "47000W"))
    config.write_text(config.read_text().replace("[server]\n", f'[server]\ntopology = "{file}"\n'))
    cluster.server.restart(signal.SIGTERM)
    assert "would lift the budget" in budget.refused("status")
    assert "server.topology" in budget.refused("budget set 5kW --base-load 100W")
    file.write_text(start)
    assert budget.do("topology reload")["concerns"] == []
    assert budget.do("budget show") == {"budget": None}
    assert budget.status()["domains"][0]["limit_w"] == 3900
    budget.has(n1=800, n2=800)
    budget.do("restore --all")


def test_a_node_that_slurm_gains_is_charged_and_unset_frees_the_gpus(start_cluster):
    cluster = start_cluster(**budget_setup(server='reconcile_interval = "1s"') | {"topology": None})
    budget = Budget(cluster, idle_w=1000, topology=one_rack(4700))
    (cluster.work / "start.toml").write_text(budget.do("topology init")["toml"])
    assert budget.do(f"topology validate {cluster.work}/start.toml")["valid"]

    budget.do("budget set 4.7kW --base-load 100W")
    budget.start_job("n1", "--gpu-power-strict")
    budget.has(n1=1000, n2=200)
    conf = cluster.etc / "slurm/slurm.conf"
    before = conf.read_text()
    conf.write_text(f"{before}NodeName=new1 Gres=gpu:unheard_of:2\n")
    budget.settles(n1=600)
    assert "new1" in budget.refused("status")

    conf.write_text(before)
    budget.wait_status(lambda status: status["warnings"], "the node to have left Slurm")
    budget.has(n1=600)
    budget.do("node forget new1")
    budget.settles(n1=1000)
    assert "it has 2 nodes, and no GPUs lie outside" in budget.attempt("doctor").stdout

    budget.do("budget unset")
    budget.settles(n1=1000, n2=1000)
    assert budget.status()["domains"] == []

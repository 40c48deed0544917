"""Steering on real Slurm. The GPUs, and so every draw, are simulated."""

from collections.abc import Callable

from rig import Cluster, uniform_nodes, wait_until

StartCluster = Callable[..., Cluster]

# Two H100s, each of 200 to 700 W with a floor of 350 W, so that the fit alone gives each 450 W.
BUDGET_W = 900
SHARE_W = 450
TOPOLOGY = f"""
[[domain]]
name = "rack1"
limit = {BUDGET_W}
[[nodes]]
names = "n[1-2]"
parents = ["rack1"]
"""
QUICK = '[agent]\ninterval = "300ms"\n'
STEERED = f'{QUICK}[policy]\ndefault_bundle = "MaxLPS"\n'


def start(start_cluster: StartCluster, toml: str) -> Cluster:
    nodes = uniform_nodes(2, gpus=1, model="H100")
    cluster = start_cluster(nodes=nodes, topology=TOPOLOGY, gpupower_toml=toml, agents=True)
    wait_limits(cluster, SHARE_W, SHARE_W)
    return cluster


def limits(cluster: Cluster) -> list[float]:
    return [gpu.limit_w for gpu in cluster.gpus.all()]


def wait_limits(cluster: Cluster, *watts: int) -> None:
    wait_until(lambda: limits(cluster) == list(watts), f"limits of {watts} W")


def assert_never_over_budget(cluster: Cluster) -> None:
    """Replays every write. The GPUs start above the budget, so only raises must end within it."""
    now: dict[str, float] = {}
    raises = 0
    for event in cluster.gpus.events():
        if event.what == "limit_w":
            now[event.uuid] = event.new
            if event.cause == "nvml" and event.new > event.old:
                raises += 1
                assert sum(now.values()) <= BUDGET_W, event
    assert raises > 2


def test_simulate_takes_the_gpus_and_the_topology_from_the_server(start_cluster):
    cluster = start(start_cluster, STEERED)
    (trace := cluster.work / "jobs.csv").write_text("submission_time,duration,num_gpu\n0,600,1\n")
    answer = cluster.gpupower("simulate", f"--trace={trace}", user="alice")
    assert answer["gpu_models"] == [{"count": 2, "min_w": 200, "max_w": 700}]
    assert (answer["budget_w"], answer["binding_domains"]) == (BUDGET_W, ["rack1"])


def test_a_hungry_job_gains_the_watts_of_a_quiet_one_and_gives_them_back(start_cluster):
    cluster = start(start_cluster, STEERED)
    # A mean that is caught halfway up would make n2 rise in two steps.
    cluster.gpus.set("n2", 0, instant_draw=True)
    hungry = cluster.start_job("--gpus=1", "-w", "n1")
    quiet = cluster.start_job("--gpus=1", "-w", "n2")
    wait_limits(cluster, SHARE_W, SHARE_W)

    cluster.gpus.set("n2", 0, demand_w=90)
    wait_limits(cluster, 700, 200)
    status = cluster.gpupower("status")
    assert status["steering"] == {"state": "on", "gpus": 2, "lowered_gpus": 1, "lent_w": 250}
    assert (status["starved"], status["throttled"]) == ([], [])

    def reported() -> bool:
        return bool(cluster.gpupower("job", str(quiet))["gpus"][0]["limit_w"] == 200)

    wait_until(reported, "the quiet job's record")
    report = cluster.gpupower("job", str(quiet))
    assert (report["starved"], report["notices"]) == (False, [])
    assert report["gpus"][0]["timeline"][-1]["reason"].startswith("steered")

    writes_before = len(cluster.gpus.writes())
    cluster.gpus.set("n2", 0, demand_w=700)
    wait_limits(cluster, SHARE_W, SHARE_W)
    writes = [w for w in cluster.gpus.writes()[writes_before:] if w.what == "limit_w"]
    assert [(w.node, w.new) for w in writes] == [("n1", SHARE_W), ("n2", SHARE_W)]

    # Awake for less than one sample and back at the same draw, it would count as bursty.
    cluster.gpus.set("n2", 0, demand_w=120)
    wait_limits(cluster, 700, 200)
    # Once nobody is short of power, nobody is held beneath their share.
    cluster.gpus.set("n1", 0, demand_w=300)
    wait_limits(cluster, SHARE_W, SHARE_W)

    assert [cluster.end_job(job) for job in (hungry, quiet)] == ["COMPLETED"] * 2
    assert not cluster.gpupower("job", str(quiet))["starved"]
    assert_never_over_budget(cluster)

    def both_ended() -> bool:
        return [job["state"] for job in cluster.gpupower("jobs")["jobs"]] == ["ended"] * 2

    wait_until(both_ended, "both jobs to end in the history")
    history = cluster.run("gpupower", "jobs", "--json").stdout
    simulate = ["gpupower", "simulate", "--trace=-", "--gpus=2", "--budget=70%"]
    assert cluster.run(*simulate, stdin=history).stdout.startswith("A model of 2 jobs")


def test_each_switch_gives_the_fitted_shares_back(start_cluster):
    cluster = start(start_cluster, QUICK)
    cluster.gpus.set("n2", 0, demand_w=90)
    for group, node, bundle in [("hungry", "n1", "MaxP"), ("quiet", "n2", "MaxLPS")]:
        name = ["--resource-group", group]
        number = node.removeprefix("n")
        cluster.gpupower("rg", "create", *name, "--external-id", number, "--policy-bundle", bundle)
        cluster.gpupower("rg", "add", *name, "--entities", node)
        cluster.gpupower("rg", "activate", *name, "--sync")
    wait_limits(cluster, 700, 200)

    def update(option: str) -> None:
        cluster.gpupower("rg", "update", "--resource-group", "quiet", option)

    for off, on in [
        ("--prs-enabled=false", "--prs-enabled=true"),
        ("--policy-bundle=MaxP", "--policy-bundle=MaxLPS"),
    ]:
        update(off)
        wait_limits(cluster, SHARE_W, SHARE_W)
        assert cluster.gpupower("steering")["gpus"] == 0
        update(on)
        wait_limits(cluster, 700, 200)

    assert cluster.run("gpupower", "steering", "off", user="alice", check=False).returncode == 1
    (loss,) = cluster.gpupower("steering", "off")["losses"]
    assert loss["lost_w"] == loss["gpus"] * (700 - SHARE_W)
    wait_limits(cluster, SHARE_W, SHARE_W)
    assert "turned steering off" in cluster.run("gpupower", "events").stdout
    cluster.server.restart()
    assert cluster.gpupower("steering")["state"] == "off"
    cluster.gpupower("steering", "on")
    wait_limits(cluster, 700, 200)

    with (cluster.etc / "gpupower/gpupower.toml").open("a") as config:
        config.write("\n[steering]\nenabled = false\n")
    cluster.server.restart()
    wait_limits(cluster, SHARE_W, SHARE_W)
    refused = cluster.run("gpupower", "steering", "on", check=False)
    assert (refused.returncode, "[steering]" in refused.stderr) == (1, True)
    assert_never_over_budget(cluster)

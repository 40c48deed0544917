"""The site's limit is a ceiling, and shares are of the default. The GPUs are simulated."""

import shutil

import pytest

from rig import Fault, Gpu, Node, uniform_nodes, wait_until
from rig.budget import IDLE_W, Budget, budget_setup, one_rack
from rig.gpus import when_free
from rig.jobs import report, srun

MAX_Q = "--gpu-power-profile=max-q"
STRICT = "--gpu-power-strict"
QUICK_AGENT = 'agent.interval = "200ms"'
GPU = ("n1", 0)


def roomy(start_cluster, *gpus):
    setup = budget_setup(one_rack(9000, "n1"), nodes=[Node("n1", gpus)])
    return Budget(start_cluster(**setup))


def limit_of(cluster, *options):
    ran = srun(cluster, "--gpus=1", *options)
    return report(cluster, ran.job)["gpus"][0]["limit_w"], ran.told[1:]


@pytest.mark.parametrize("has_budget", [False, True], ids=["plain", "budget"])
def test_shares_are_of_the_default_and_only_an_admin_goes_above_it(start_cluster, has_budget):
    if has_budget:
        cluster = roomy(start_cluster, Gpu("H100NVL")).cluster
    else:
        cluster = start_cluster(nodes=[Node("n1", [Gpu("H100NVL")])], agents=True)
    assert limit_of(cluster) == (310, [])
    assert limit_of(cluster, MAX_Q, STRICT) == (263, [])
    assert limit_of(cluster, "--gpu-power-profile=max-p", STRICT) == (310, [])
    assert limit_of(cluster, "--gpu-power-cap=80%") == (248, [])
    limit, (warning,) = limit_of(cluster, "--gpu-power-cap=400")
    assert (limit, "clamped to 310 W" in warning) == (310, True)
    assert max(it.new for it in cluster.gpus.writes() if it.what == "limit_w") == 310

    cluster.gpupower("set", "-n", "n1", "--cap", "400")
    assert (limit_of(cluster), limit_of(cluster, MAX_Q)) == ((400, []), (340, []))
    cluster.gpupower("unset", "-n", "n1")
    assert limit_of(cluster) == (310, [])


def test_shares_are_of_a_limit_that_the_site_has_raised(start_cluster):
    cluster = start_cluster(nodes=[Node("n1", [Gpu("H100NVL", limit_w=400)])])
    assert limit_of(cluster, MAX_Q) == (340, [])


def test_max_q_is_a_success_on_every_gpu_that_has_a_limit(start_either):
    models = {"H100": 595, "T4": 60, "P2000": 75}
    nodes = [Node(model.lower(), [Gpu(model)]) for model in [*models, "P400"]]
    cluster = start_either(nodes=nodes)
    assert limit_of(cluster, "-w", "h100", MAX_Q, STRICT) == (595, [])
    for model, limit in models.items():
        assert limit_of(cluster, "-w", model.lower(), MAX_Q, STRICT) == (limit, [])
    limit, (warning,) = limit_of(cluster, "-w", "p400", MAX_Q)
    assert (limit, "cannot be set" in warning) == (None, True)


def test_a_budget_keeps_a_cap_that_it_found_through_a_reset(start_cluster):
    budget = roomy(start_cluster, Gpu("H100", limit_w=400), Gpu("H100"))
    job = budget.start_job("n1")
    budget.has(n1=[400, 700])
    assert "had without gpupower" in budget.reason(job)
    budget.cluster.reboot("n1")
    budget.settles(n1=[400, 700])
    budget.cluster.end_job(job)

    budget.activate("team", "n1")
    budget.has(n1=[400, 700])
    budget.attempt("gpu-policy --node n1=600,600")
    budget.settles(n1=[400, 600])
    budget.do("rg delete --resource-group team")
    budget.do("set -n n1 --profile max-q")
    budget.start_job("n1")
    budget.has(n1=[400, 595])


def test_in_a_budget_a_lowering_by_hand_holds_until_a_raise_by_hand(start_cluster):
    budget = roomy(start_cluster, Gpu("H100"), Gpu("H100"))
    cluster = budget.cluster

    job = budget.start_job("n1")
    cluster.gpus.set(*GPU, limit_w=250)
    wait_site_limit(budget, 250)
    assert "250 W" in cluster.logs()["agent-n1.log"]
    assert "from 700 W to 250 W" in budget.attempt("events").stdout
    cluster.end_job(job)
    cluster.agents["n1"].restart()
    cluster.server.restart()
    budget.start_job("n1")
    budget.settles(n1=[250, 700])
    assert budget.status()["healthy"]

    cluster.gpus.set(*GPU, limit_w=700)
    wait_site_limit(budget, 700)
    budget.settles(n1=700)


def wait_site_limit(budget, watts):
    wait_until(lambda: budget.do("gpus")["gpus"][0]["site_limit_w"] == watts, "the site limit")


@pytest.mark.parametrize("service", ["reset", "driver upgrade"])
def test_a_service_lifts_no_site_limit_where_persistence_mode_comes_back(start_cluster, service):
    budget = roomy(start_cluster, Gpu("H100", limit_w=400, persistence=True))
    cluster = budget.cluster
    wait_until(lambda: cluster.gpus.on("n1")[0].energy_j > 1000, "the counter to run")
    budget.do("mode pause -n n1")
    if service == "reset":
        when_free(lambda: cluster.gpus.reset(*GPU))
    else:
        when_free(lambda: cluster.gpus.upgrade_driver("n1", "610.1"))
    cluster.gpus.set(*GPU, persistence=True)
    budget.do("mode enforce -n n1")
    budget.start_job("n1")
    budget.settles(n1=400)
    assert budget.do("gpus")["gpus"][0]["site_limit_w"] == 400


def test_a_lowering_by_hand_holds_when_the_gpu_was_unreadable(start_cluster):
    budget = roomy(start_cluster, Gpu("H100"))
    gpus = budget.cluster.gpus
    budget.start_job("n1")
    gpus.inject("n1", Fault.error(999).on("GetPowerManagementLimit$"))
    budget.wait_status(lambda status: status["faults"], "the fault")
    gpus.set(*GPU, limit_w=250)
    gpus.clear_faults()
    wait_site_limit(budget, 250)
    budget.has(n1=250)


def test_a_lowering_by_hand_holds_when_the_agent_dies_at_another_gpu(start_cluster):
    budget = roomy(start_cluster, Gpu("H100"), Gpu("H100"))
    cluster = budget.cluster
    budget.activate("team", "n1:0")
    cluster.gpus.inject("n1", Fault.hang().on("SetPowerManagementLimit"), gpu=1)
    cluster.sbatch("--gpus=2", script="sleep 100")
    wait_until(lambda: any((cluster.state / "n1/lock").read_bytes()[8:]), "the write to begin")
    cluster.gpus.set(*GPU, limit_w=250)
    cluster.agents["n1"].kill()
    cluster.gpus.clear_faults()
    cluster.agents["n1"].start()
    budget.settles(n1=[250, 700])
    wait_site_limit(budget, 250)


def test_a_limit_that_is_set_on_an_idle_gpu_is_the_sites(start_cluster):
    budget = roomy(start_cluster, Gpu("H100"))
    budget.cluster.gpus.set(*GPU, limit_w=400)
    wait_site_limit(budget, 400)
    budget.start_job("n1")
    budget.settles(n1=400)


def test_a_script_that_puts_back_the_idle_limit_has_lowered_nothing(start_cluster):
    budget = roomy(start_cluster, Gpu())
    budget.do("mode pause -n n1")
    budget.cluster.gpus.set(*GPU, limit_w=1000)
    wait_until(lambda: budget.do("gpus")["gpus"][0]["limit_w"] == 1000, "the agent's look")
    budget.cluster.gpus.set(*GPU, limit_w=IDLE_W)
    budget.do("mode enforce -n n1")
    budget.start_job("n1")
    budget.settles(n1=1000)


def test_a_lowering_by_hand_outlasts_the_job_that_it_met(start_either):
    cluster = start_either(nodes=uniform_nodes(1, 1, "H100"))
    job = cluster.start_job("--gpus=1", "--gpu-power-cap=400")
    cluster.gpus.set(*GPU, limit_w=250)
    cluster.end_job(job)
    assert cluster.gpus.altered() == {GPU: (250, "")}
    assert limit_of(cluster, "--gpu-power-cap=400")[0] == 250
    cluster.gpus.set(*GPU, limit_w=700, persistence=False)
    assert limit_of(cluster, "--gpu-power-cap=400") == (400, [])


def test_the_later_of_a_hand_and_a_standing_cap_counts(start_cluster):
    nodes = [Node("n1", [Gpu("H100", persistence=True)])]
    cluster = start_cluster(nodes=nodes, agents=True, gpupower_toml=QUICK_AGENT)
    wait_until(lambda: cluster.gpupower("gpus")["gpus"], "the agent's report")
    cluster.gpupower("set", "-n", "n1", "--cap", "500")
    cluster.gpus.set(*GPU, limit_w=250)
    assert limit_of(cluster) == (250, [])
    cluster.gpupower("set", "-n", "n1", "--cap", "450")
    assert limit_of(cluster) == (450, [])
    cluster.gpupower("unset", "-n", "n1")
    cluster.gpus.set(*GPU, limit_w=700)


@pytest.mark.parametrize("has_budget", [False, True], ids=["plain", "budget"])
def test_a_profile_that_lowers_the_limit_keeps_its_saving(start_cluster, has_budget):
    if has_budget:
        cluster = roomy(start_cluster, Gpu()).cluster
    else:
        cluster = start_cluster(nodes=uniform_nodes(1, gpus=1))
    cluster.gpus.set(*GPU, profile_limit_w=800)
    training = "--gpu-power-profile=llm-training"
    assert limit_of(cluster, training, STRICT) == (800, [])
    assert limit_of(cluster, training, "--gpu-power-cap=600") == (600, [])
    assert limit_of(cluster) == (1000, [])


def test_set_takes_single_gpus(start_cluster):
    budget = roomy(start_cluster, *[Gpu("H100")] * 3)
    budget.start_job("n1")
    assert "n1:0,1" in budget.do("set -n n1:0-1 --cap 400")["status"]["diag_msg"]
    budget.has(n1=[400, 400, 700])
    budget.do("set -n n1 --cap 600")
    budget.do("unset -n n1:1")
    budget.cluster.server.restart()
    budget.settles(n1=[400, 600, 600])
    assert "n1 has no GPU 3" in budget.refused("set -n n1:2-3 --cap 300")
    assert budget.attempt("set -n n1:x --cap 300").returncode == 2
    budget.do("unset -n n1")
    budget.settles(n1=700)


def test_a_node_that_loses_its_folder_gets_its_site_limits_from_the_server(start_cluster):
    budget = roomy(start_cluster, Gpu(limit_w=900), Gpu())
    cluster = budget.cluster
    cluster.agents["n1"].stop()
    shutil.rmtree(cluster.state / "n1")
    cluster.agents["n1"].start()
    job = budget.start_job("n1")
    budget.settles(n1=[900, 1000])
    cluster.end_job(job)
    budget.settles(n1=IDLE_W)
    budget.do("restore --all")
    assert budget.limits("n1") == [900, 1000]


@pytest.mark.parametrize(
    "call",
    [
        "GetCurrentProfiles",
        "GetProfilesInfo",
        "GetEnforcedPowerLimit",
        "GetPowerManagementDefaultLimit",
        "GetMigMode",
        "GetFieldValues",
        "GetName",
    ],
)
def test_an_optional_call_that_fails_costs_no_limit(start_cluster, call):
    cluster = start_cluster(nodes=uniform_nodes(1, gpus=1), server=False)
    for code in (999, 26, 3):
        cluster.gpus.inject("n1", Fault.error(code).on(call))
        ran = srun(cluster, "--gpus=1", "--gpu-power-cap=400", STRICT)
        assert (ran.during, cluster.gpus.altered()) == ({GPU: (400, "")}, {}), code
        cluster.gpus.clear_faults()
        shutil.rmtree(cluster.state / "n1")


def test_an_empty_mig_place_may_be_a_bad_argument(start_cluster):
    cluster = start_cluster(nodes=[Node("n1", [Gpu("A100", slices=["7g.40gb"])])], server=False)
    cluster.gpus.inject("n1", Fault.error(2).on("GetMigDeviceHandleByIndex"), after=1)
    probed = cluster.run("gpupower-hook", "probe", env={"SLURMD_NODENAME": "n1"})
    assert "MIG-" in probed.stdout


@pytest.mark.parametrize("mishap", ["no driver", "server stopped"])
def test_a_lost_folder_and_a_second_mishap_make_no_idle_limit_the_sites(start_cluster, mishap):
    budget = roomy(start_cluster, Gpu(), Gpu())
    cluster = budget.cluster
    wait_until(lambda: budget.do("gpus")["gpus"][1]["limit_w"] == IDLE_W, "the agent's report")
    cluster.agents["n1"].stop()
    shutil.rmtree(cluster.state / "n1")
    if mishap == "no driver":
        cluster.gpus.inject("n1", Fault.no_driver())
    else:
        cluster.server.restart()
    cluster.agents["n1"].start()
    if mishap == "no driver":
        budget.wait_status(lambda status: status["faults"], "the fault")
        cluster.gpus.clear_faults()
    budget.start_job("n1")
    budget.settles(n1=1000)


def test_a_default_that_cannot_be_read_is_not_taken_for_the_maximum(start_cluster):
    cluster = start_cluster(nodes=uniform_nodes(1, 1, "H100NVL"))
    cluster.gpus.inject("n1", Fault.error(999).on("DefaultLimit"))
    assert limit_of(cluster, "--gpu-power-cap=70%") == (217, [])

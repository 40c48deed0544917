"""Throttled time, Grace modules' energy and durations are true. The GPUs are simulated."""

from functools import partial

import pytest

from rig import Gpu, Hook, Node, uniform_nodes, wait_until
from rig.agent import with_agent
from rig.clock import ShiftedClock
from rig.jobs import report, srun

QUICK_AGENT = 'agent.interval = "500ms"'


def run_until_drawn(cluster, joules, *options, meanwhile=lambda: None):
    job = cluster.start_job(*options)
    goal = cluster.gpus.on("n1")[0].energy_j + joules
    wait_until(lambda: cluster.gpus.on("n1")[0].energy_j > goal, f"{joules} J to be drawn")
    meanwhile()
    cluster.end_job(job)
    return report(cluster, job)


@pytest.mark.parametrize("has_agent", [True, False], ids=["agent", "hooks"])
def test_throttled_is_only_the_time_in_which_our_limit_held_a_gpu_back(start_cluster, has_agent):
    gpus = [Gpu(), Gpu(), Gpu(limit_w=400), Gpu()]
    cluster = start_cluster(nodes=[Node("n1", gpus)], agents=has_agent, gpupower_toml=QUICK_AGENT)
    cluster.gpus.set("n1", 0, cap_fill=0.947)
    cluster.gpus.set("n1", 1, demand_w=300, false_throttle=1.0)
    cluster.gpus.set_out_of_band_limit("n1", 3, 480)
    shown = run_until_drawn(cluster, 1000, "--gpus=4", "--gpu-power-cap=500")
    ours, light, of_site, of_bmc = (gpu["throttled_s"] for gpu in shown["gpus"])
    assert 1.5 < ours <= cluster.gpus.on("n1")[0].throttled_s + 0.1
    assert (light, of_site, of_bmc) == (0, 0, 0)
    plain = run_until_drawn(cluster, 500, "--gpus=4")
    assert [gpu["throttled_s"] for gpu in plain["gpus"]] == [0] * 4


@pytest.mark.parametrize(("own_w", "neighbour_w"), [(200, 1200), (1200, 100)])
def test_throttled_goes_by_a_grace_gpus_own_draw(start_cluster, own_w, neighbour_w):
    cluster = with_agent(start_cluster, [Gpu("GB200")] * 2, gpupower_toml=QUICK_AGENT)
    own = cluster.gpus.by_minor("n1", 0).index
    cluster.gpus.set("n1", own, demand_w=own_w)
    cluster.gpus.set("n1", 1 - own, demand_w=neighbour_w)
    wait_until(lambda: cluster.gpupower("gpus")["gpus"][own]["draw_w"] < own_w + 10, "its draw")
    (gpu,) = run_until_drawn(cluster, 4000, "--gpus=1", "--gpu-power-cap=800")["gpus"]
    true_s = cluster.gpus.on("n1")[own].throttled_s
    assert true_s / 2 <= gpu["throttled_s"] <= true_s * 1.1


@pytest.mark.parametrize(("model", "gpus"), [("GH200", 1), ("GB200", 2)])
def test_a_grace_modules_energy_is_labelled_and_counted_once(start_cluster, model, gpus):
    cluster = start_cluster(nodes=uniform_nodes(1, gpus, model), agents=True)
    wait_until(lambda: cluster.gpupower("gpus")["gpus"], "the agent's report")
    before = cluster.gpus.on("n1")[0].energy_j
    shown = run_until_drawn(cluster, 2000, f"--gpus={gpus}", "--gpu-power-cap=600")
    assert 2000 < shown["energy_j"] <= cluster.gpus.on("n1")[0].energy_j - before
    assert [gpu["energy_is_of_module"] for gpu in shown["gpus"]] == [True] * gpus
    assert "Grace module" in shown["notices"][0]
    usage = cluster.gpupower("report")
    assert usage["total"]["energy_kwh"] * 3.6e6 == pytest.approx(shown["energy_j"], rel=0.01)
    assert any("Grace" in notice for notice in usage["notices"])


def test_a_module_limit_that_binds_is_told(start_cluster):
    cluster = start_cluster(nodes=uniform_nodes(1, 1, "GH200"))
    cluster.gpus.set_module_limit("n1", 0, 660)
    # The driver then refuses to turn persistence mode off, which must leave no fault behind.
    with cluster.gpus.attach("n1"):
        ran = srun(cluster, "--gpus=1", "--gpu-power-profile=max-q")
    assert "Grace module, with the CPU and memory, is limited to 660 W" in ran.told[1]
    assert report(cluster, ran.job)["gpus"][0]["module_limit_w"] == 660
    assert cluster.gpupower("status")["healthy"]
    cluster.gpus.set("n1", 0, persistence=False)


def test_a_nodes_clock_changes_no_duration(start_either):
    cluster = start_either(nodes=uniform_nodes(1, gpus=1))
    clock = ShiftedClock(cluster)
    for hook in (Hook.PROLOG, Hook.EPILOG):
        cluster.hooks.wrap(hook, f'LD_PRELOAD={clock.library} exec "$HOOK"')

    for first, last in ((0, 120), (120, 120), (0, -120), (-120, -120)):
        clock.shift(first)
        step = partial(clock.shift, last)
        shown = run_until_drawn(cluster, 1000, "--gpus=1", meanwhile=step)
        (gpu,) = shown["gpus"]
        assert gpu["mean_power_w"] == pytest.approx(1000, rel=0.15), (first, last)
        assert 1 < (shown["ended_ms"] - shown["started_ms"]) / 1000 < 60, (first, last)
        assert 0.9 < sum(period["duration_s"] for period in gpu["timeline"]) < 60
    if cluster.setup.server:
        assert 4 < cluster.gpupower("report")["total"]["gpu_hours"] * 3600 < 100

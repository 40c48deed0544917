"""`gpupower-hook measure` finds what the simulated GPU was set up to do, and leaves it as found."""

import json
import signal

import pytest

from rig import Fault, Gpu, Node, Timing, wait_until
from rig.budget import Budget, budget_setup

ON_N1 = {"SLURMD_NODENAME": "n1"}
MEASURE = ("gpupower-hook", "measure")


def measure(cluster, *options):
    return json.loads(cluster.run(*MEASURE, "--json", *options, env=ON_N1).stdout)


def test_by_default_it_only_reads(start_cluster):
    cluster = start_cluster(nodes=[Node("n1", [Gpu("GB200")] * 2)], timing=Timing(call_s=0.005))
    for index in range(2):
        cluster.gpus.set("n1", index, demand_w=600)
    found = measure(cluster, "--gpu=1")
    load = found["load"]
    assert (found["gpu"]["index"], found["writes"], load["counter_scope"]) == (1, None, "module")
    assert load["counter_w"] == pytest.approx(2 * 600 + 130, rel=0.2)
    assert min(read["median_ms"] for read in found["reads"]) >= 5
    assert not cluster.gpus.writes()
    assert not list(cluster.state.glob("n1/*"))


def test_with_write_it_tries_a_limit_and_each_profile_and_puts_them_back(start_cluster):
    cluster = start_cluster(nodes=[Node("n1", [Gpu(limit_w=900)])], agents=True)
    cluster.gpus.set("n1", 0, cap_fill=0.9, profile_limit_w=800)
    writes = measure(cluster, "--write")["writes"]
    limit = writes["limit"]
    assert (limit["binds"], limit["enforced_after_ms"]) == (True, 0)
    assert limit["draw_followed_ms"] > 0
    assert limit["settled_draw_w"] == pytest.approx(0.9 * limit["limit_w"], rel=0.02)
    assert {(it["limit_w"], it["limit_afterwards_w"]) for it in writes["profiles"]} == {(800, 1000)}
    assert "MAX_Q" in [it["profile"] for it in writes["profiles"]]
    assert not cluster.gpus.altered()

    # The agent has taken none of that for the site's doing.
    job = cluster.start_job("--gpus=1", "--gpu-power-cap=100%")
    assert cluster.gpus.on("n1")[0].limit_w == 900
    refused = cluster.run(*MEASURE, "--write", env=ON_N1, check=False)
    assert (refused.returncode, f"job {job} has this GPU" in refused.stderr) == (1, True)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=lambda how: how.name)
def test_an_interrupted_trial_is_put_back(start_cluster, how):
    cluster = start_cluster(nodes=[Node("n1", [Gpu("H100", limit_w=600)])], server=False)
    running = cluster.spawn(*MEASURE, "--write", env=ON_N1)
    wait_until(cluster.gpus.altered, "the trial's limit")
    running.send_signal(how)
    running.communicate()
    if how == signal.SIGKILL:
        cluster.run("gpupower-hook", "restore", env=ON_N1)
    assert not cluster.gpus.altered()


def test_it_writes_nothing_inside_a_budget_and_tells_of_a_refusal(start_cluster):
    cluster = Budget(start_cluster(**budget_setup())).cluster
    writes = len(cluster.gpus.writes())
    refused = cluster.run(*MEASURE, "--write", env=ON_N1, check=False)
    assert (refused.returncode, "inside a budget" in refused.stderr) == (1, True)
    assert len(cluster.gpus.writes()) == writes

    cluster = start_cluster(nodes=[Node("n1", [Gpu("H100")])])
    cluster.gpus.inject("n1", Fault.no_permission())
    failed = cluster.run(*MEASURE, "--write", env=ON_N1, check=False)
    assert (failed.returncode, "failed: cannot set the limit" in failed.stdout) == (1, True)


def test_it_writes_nothing_under_a_job_that_only_slurm_knows(start_cluster):
    cluster = start_cluster(nodes=[Node("n1", [Gpu("H100")])], hooks=False, plugin=False)
    job = cluster.start_job("--gpus=1")
    refused = cluster.run(*MEASURE, "--write", env=ON_N1, check=False)
    assert (refused.returncode, f"job {job} runs on this node" in refused.stderr) == (1, True)
    assert not cluster.gpus.writes()

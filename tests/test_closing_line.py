"""The line that ends a job's output, on real Slurm with simulated GPUs."""

import re
import signal

import pytest

from rig import uniform_nodes, wait_until
from rig.budget import Budget, budget_setup
from rig.jobs import closing, report

NODES = uniform_nodes(2, gpus=2)
CAP = "--gpu-power-cap=600"


def kwh(line):
    return float(re.search(r"([\d.]+) kWh", line)[1])


def draw(cluster, watts):
    for node in cluster.nodes:
        for index in range(2):
            cluster.gpus.set(node, index, demand_w=watts)


def test_every_kind_of_job_ends_with_its_whole_figures(start_cluster):
    # The agents would not read the counters by themselves within these jobs.
    cluster = start_cluster(nodes=NODES, agents=True, gpupower_toml='[agent]\ninterval = "15s"')
    draw(cluster, 500)
    wide = ["-N2", "--gres=gpu:2", CAP]

    job = cluster.sbatch(*wide, script="srun sleep 1")
    cluster.wait_job(job)
    line = closing(cluster.output(job))
    assert kwh(line) * 3.6e6 == pytest.approx(report(cluster, job)["energy_j"], rel=0.5)
    assert re.search(r"mean of (4[89]\d|5[01]\d) W per GPU; it was not slowed$", line), line

    for command in (["srun", *wide, "sleep", "1"], ["salloc", "-Q", *wide, "srun", "sleep", "1"]):
        line = closing(cluster.run(*command, user="alice").stderr)
        assert kwh(line) > 4 * 500 / 3.6e6
        assert "partial" not in line
        cluster.wait_idle()

    job = cluster.start_job(*wide)
    cluster.run("scancel", str(job))
    cluster.wait_job(job)
    assert f"job {job} used" in closing(cluster.output(job))
    running = cluster.spawn("srun", *wide, "sh", "-c", "echo $SLURM_JOB_ID > id; cat", user="alice")
    cluster.run("scancel", cluster.wait_file("id").strip())
    running.wait()
    assert "used" in closing(running.communicate()[1])
    cluster.wait_idle()

    assert cluster.run("srun", "--gres=gpu:1", "true", user="alice").stderr == ""

    job = cluster.start_job(*wide)
    cluster.server.stop(signal.SIGKILL)
    cluster.agents["n2"].kill()
    cluster.end_job(job)
    assert "this is partial" in closing(cluster.output(job))


def test_an_option_of_a_step_or_of_a_later_part_also_brings_the_line(start_cluster):
    cluster = start_cluster(nodes=NODES, agents=True)
    job = cluster.sbatch("--gres=gpu:1", script=f"srun {CAP} true")
    cluster.wait_job(job)
    assert f"job {job} used" in closing(cluster.output(job))
    ran = cluster.run("salloc", "-Q", "--gres=gpu:1", "srun", CAP, "true", user="alice")
    assert "used" in closing(ran.stderr)

    # The first part has no GPU.
    parts = ["-wn1", ":", "-wn2", "--gres=gpu:2", CAP]
    job = int(cluster.run("sbatch", "--parsable", "--wrap=true", *parts, user="alice").stdout)
    cluster.wait_idle()
    assert f"job {job} used" in closing(cluster.output(job))
    whole = report(cluster, job)
    assert (whole["notices"], whole["partial"], len(whole["gpus"])) == ([], False, 2)
    assert "Requested:  cap 600W" in cluster.run("gpupower", "job", str(job)).stdout
    assert "used" in closing(cluster.run("srun", *parts, "true", user="alice").stderr)


def test_a_job_that_asked_for_nothing_is_told_how_long_and_why_it_was_slowed(start_cluster):
    cluster = start_cluster(**budget_setup())
    budget = Budget(cluster)
    draw(cluster, 1000)
    first = budget.start_job("n1")
    second = budget.start_job("n2")
    budget.settles(n1=800, n2=800)
    wait_until(lambda: report(cluster, first)["gpus"][0]["throttled_s"], "a reading")
    assert "of alice on n1" in budget.attempt("status").stdout
    cluster.end_job(second)
    budget.settles(n1=1000)
    slowed = wait_until(
        lambda: (it := report(cluster, first)["slowed"]) and not it["is_now"] and it, "the raise"
    )
    cluster.end_job(first)

    why = "with limits as low as 800 W instead of 1000 W (throttled: rack is at its power limit)"
    assert closing(cluster.output(first)).endswith(why)
    ended = report(cluster, first)
    assert 0 < slowed["for_s"] == ended["slowed"]["for_s"] < ended["length_s"]
    text = budget.attempt(f"job {first}").stdout.splitlines()
    assert text[1].startswith("Speed:      slowed for")
    assert "this counts GPUs only" in text[4]


def test_without_a_server_the_site_s_switch_and_tariff_hold(start_cluster):
    toml = '[jobs]\nclosing_line = true\n[energy]\nprice_per_kwh = 1000\ncurrency = "EUR"'
    cluster = start_cluster(nodes=NODES, server=False, gpupower_toml=toml)
    draw(cluster, 500)
    job = cluster.sbatch("--gres=gpu:1", script="srun sleep 0.3")
    cluster.wait_job(job)
    line = closing(cluster.output(job))
    assert float(re.search(r"([\d.]+) EUR", line)[1]) == pytest.approx(kwh(line) * 1000, rel=0.02)
    step = report(cluster, f"{job}.0")
    assert 0 < step["energy_j"] < report(cluster, job)["energy_j"]

    # A login node has no node's files.
    cluster.state.chmod(0o700)
    ran = cluster.run("srun", "-N2", "--gres=gpu:1", "true", user="alice")
    cluster.state.chmod(0o755)
    assert "this is partial" in closing(ran.stderr)

    config = cluster.etc / "gpupower/gpupower.toml"
    config.write_text(config.read_text().replace("true", "false").replace("1000", "7"))
    assert closing(cluster.run("srun", "--gres=gpu:1", CAP, "true", user="alice").stderr) is None
    billed = report(cluster, job)
    assert billed["cost"] == pytest.approx(billed["energy_j"] / 3.6e3)

"""The bill, sacct and a pilot's reports, on real Slurm and slurmdbd with simulated GPUs."""

import csv

import pytest

from rig import Gpu, Hook, Node, uniform_nodes, wait_until
from rig.accounting import start_accounting
from rig.budget import Budget, budget_setup
from rig.jobs import report, srun

SITE = """
[jobs]
admin_comment = true
[defaults.qos.low]
profiles = "max-q"
[energy]
price_per_kwh = 0.25
currency = "EUR"
co2_g_per_kwh = 400
pue = 1.5
base_load = "1kW"
include_base_load = false
"""


def run_job(cluster, *options, script="true"):
    job = cluster.sbatch("--gres=gpu:1", *options, script=script)
    cluster.wait_job(job)
    return report(cluster, job)


def kwh(*jobs):
    return sum(job["energy_j"] for job in jobs) / 3.6e6


def test_a_bill_by_account_qos_and_model_and_each_job_s_energy_in_sacct(start_cluster):
    nodes = [Node("n1", [Gpu("B200")] * 2), Node("n2", [Gpu("H100")] * 2)]
    cluster = start_cluster(nodes=nodes, gpupower_toml=SITE)
    start_accounting(
        cluster,
        "add account physics,arts",
        "add account astro,hep parent=physics",
        "add qos low",
        "add user alice account=astro,hep,arts,physics qos=normal,low",
    )
    astro = run_job(cluster, "-Aastro", "-wn1", "--qos=low")
    assert astro["gpus"][0]["limit_w"] == 850
    assert (astro["cost"], astro["co2_kg"]) == pytest.approx((kwh(astro) * 0.375, kwh(astro) * 0.6))

    config = cluster.etc / "gpupower/gpupower.toml"
    edited = config.read_text().replace("0.25", "0.5").replace("load = false", "load = true")
    config.write_text(edited.replace("defaults.qos.low", "defaults.partition.none"))
    assert "energy" in cluster.gpupower("config", "reload")["applied"]
    noted = {}
    for account, comment in [("hep", "ticket=7 | x"), ("arts", '{"Site":1}')]:
        job = cluster.start_job("--gres=gpu:1", f"-A{account}", "-wn2")
        cluster.run("scontrol", "update", f"JobId={job}", f"AdminComment={comment}")
        cluster.end_job(job)
        noted[account] = report(cluster, job)
    hep, arts = noted.values()
    array = run_job(cluster, "-Aphysics", "-wn1", "--array=0-1")

    assert report(cluster, astro["job_id"])["cost"] == astro["cost"]
    assert hep["cost"] == pytest.approx((kwh(hep) + hep["gpu_hours"] * 0.5) * 0.75)
    whole = cluster.gpupower("report", "--month", "this")
    assert whole["total"]["cost"] == pytest.approx(
        sum(it["cost"] for it in (astro, hep, arts, array))
    )
    assert "share of their nodes' base load, times a PUE of 1.5" in whole["bill_includes"]
    (physics,) = whole["parents"]
    assert (physics["name"], physics["jobs"]) == ("physics", 4)
    assert physics["energy_kwh"] == pytest.approx(kwh(astro, hep, array))
    text = cluster.run("gpupower", "report").stdout.splitlines()
    names = ["physics", "  (its own jobs)", "  astro", "  hep", "arts"]
    assert [line[:16].rstrip() for line in text[3:8]] == names

    def jobs_by(*options):
        printed = cluster.run("gpupower", "report", "--csv", *options).stdout
        header, *rows = csv.reader(printed.splitlines())
        keys = header.index("jobs")
        return {",".join(row[:keys]): int(row[keys]) for row in rows if row[0] != "(idle)"}

    assert jobs_by("--roll-up") == {"arts": 1, "physics": 4}
    assert jobs_by("-A", "Physics", "--by", "qos") == {"low": 1, "normal": 3}
    assert list(jobs_by("--by", "model,partition").values()) == [3, 2]
    assert jobs_by("-u", "bob") == jobs_by("--month", "last") == {}
    assert len(cluster.gpupower("jobs", "-A", "physics")["jobs"]) == 4

    def figure(job):
        return f"gpu_energy_j={job['energy_j']:.0f}"

    expected = [
        f"{figure(astro)};",
        f"ticket=7 | x {figure(hep)};",
        f'{{"Site":1}};{figure(arts)}',
        *(f"{figure(task)};" for task in array["tasks"]),
    ]
    sacct = ["sacct", "-aXnP", "--delimiter=;", "--format=AdminComment,SystemComment"]
    wait_until(lambda: sorted(cluster.run(*sacct).stdout.splitlines()) == sorted(expected), "sacct")


def test_a_pilot_and_a_comparison_keep_measured_apart_from_estimated(start_cluster):
    setup = budget_setup()
    cluster = start_cluster(**setup)
    budget = Budget(cluster)
    assert budget.do("report --pilot")["estimated"] is None
    for node in cluster.nodes:
        for index in range(2):
            cluster.gpus.set(node, index, demand_w=1000 if node == "n1" else 750)

    def run(name, *options, script="sleep 1"):
        cluster.wait_job(cluster.sbatch("-wn1", f"-J{name}", *options, script=script))

    run("train", "--gres=gpu:1", "--gpu-power-cap=500")
    run("train", "--gres=gpu:2")
    run("other", "--gres=gpu:1")
    run("train", "--gres=gpu:1", script="sleep 0.2; false")
    run("train", "--gres=gpu:1", script="sleep 0.2; scancel $SLURM_JOB_ID; sleep 60")
    for restarts in "01":
        requeued = {"SLURM_JOB_RESTART_COUNT": restarts, "SLURM_JOB_NAME": "train"}
        for hook in (Hook.PROLOG_SLURMCTLD, Hook.PROLOG, Hook.EPILOG, Hook.EPILOG_SLURMCTLD):
            cluster.call_hook(hook, 900, env=requeued)
    (alone,) = budget.do("report --compare")["comparisons"]
    assert (alone["setting"], alone["estimated"]) == ("cap 500W", None)
    assert "There is nothing to compare" in budget.attempt("report --compare").stdout
    run("train", "--gres=gpu:1")
    (compared,) = budget.do("report --compare")["comparisons"]
    powers = [compared[side]["mean_power_w"] for side in ("measured_with", "measured_without")]
    assert powers == pytest.approx([500, 1000], rel=0.25)
    energies = [compared[side]["energy_kwh"] for side in ("measured_with", "measured_without")]
    saved = compared["estimated"]["energy_saved_pct"]
    assert saved == pytest.approx(100 * (1 - energies[0] / energies[1]))

    budget.do("set -n n1 --cap 400")
    run("train", "--gres=gpu:1")
    budget.do("unset -n n1")
    again, capped = budget.do("report --compare")["comparisons"]
    assert (again, capped["setting"]) == (compared, "node's limit 400 W")

    budget.do("restore --all")
    budget.do("mode observe")
    hungry, modest = (budget.start_job(node) for node in cluster.nodes)

    def pilot():
        found = budget.do("report --pilot")
        over = any(peak["over_limit_s"] for peak in found["measured"]["peaks"])
        return over and found["estimated"] and found["estimated"]["slowed_jobs"] and found

    wait_until(pilot, "the pilot's first readings")
    for job in (hungry, modest):
        cluster.end_job(job)
        assert cluster.output(job) == ""
    found = pilot()
    peaks = [(it["domain"], it["peak_w"], it["limit_w"]) for it in found["measured"]["peaks"]]
    assert peaks == [(None, 3500, None), ("rack", 3700, 3400)]
    estimated = found["estimated"]
    assert (estimated["throttled_jobs"], estimated["slowed_jobs"]) == (2, 1)
    assert [job["job"] for job in estimated["jobs"]] == [str(hungry), str(modest)]
    assert "2 jobs would have been throttled" in budget.attempt("report --pilot").stdout
    assert "it would be 600 W" in srun(cluster, "--gres=gpu:1", "--gpu-power-cap=600").stderr


def test_a_pilot_needs_a_budget_for_an_estimate_and_outlasts_a_silent_node(start_cluster):
    toml = '[agent]\ninterval = "200ms"\n[server]\nsilent_after = "2s"'
    cluster = start_cluster(nodes=uniform_nodes(2, gpus=2), agents=True, gpupower_toml=toml)
    cluster.gpupower("mode", "observe")
    job = cluster.start_job("-wn1", "--gres=gpu:2")

    def pilot():
        return cluster.gpupower("report", "--pilot")

    wait_until(lambda: pilot()["measured"]["jobs"], "the job's record")
    assert pilot()["estimated"] is None
    assert "no budget was set" in cluster.run("gpupower", "report", "--pilot").stdout

    wait_until(lambda: len(cluster.gpupower("gpus")["gpus"]) == 4, "both agents")
    cluster.agents["n2"].kill()
    wait_until(lambda: any(it["partial_s"] for it in pilot()["measured"]["peaks"]), "n2's silence")
    cluster.gpupower("budget", "set", "1500W", "--base-load", "100W")
    wait_until(lambda: len(pilot()["measured"]["peaks"]) == 2, "the budget's first sample")
    peak = pilot()["measured"]["peaks"][1]
    assert peak["peak_w"] == 2100
    assert peak["over_limit_s"] == peak["partial_s"] == peak["sampled_s"] > 0
    assert ">=2100 W" in cluster.run("gpupower", "report", "--pilot").stdout
    cluster.end_job(job)


def test_sacct_gets_the_energy_of_a_job_that_shrank_and_marks_that_of_a_shared_gpu(start_cluster):
    nodes = [Node(name, [Gpu("B200")], gres="gpu:1,shard:2") for name in ("n1", "n2")]
    gres_conf = "Name=gpu File=/dev/nvidia0\nName=shard Count=2"
    cluster = start_cluster(
        nodes=nodes, gres_conf=gres_conf, slurm_conf="GresTypes=gpu,shard", gpupower_toml=SITE
    )
    start_accounting(cluster, "add account lab", "add user alice account=lab")
    shrunk = cluster.start_job("-N2", "--gres=gpu:1")
    cluster.run("scontrol", "update", f"JobId={shrunk}", "NodeList=n1")
    cluster.end_job(shrunk)
    shared = cluster.sbatch("--gres=shard:1", script="sleep 0.3")
    cluster.wait_job(shared)

    def noted(job):
        sacct = ["sacct", "-aXnP", f"-j{job}", "--format=AdminComment"]
        return set(wait_until(lambda: cluster.run(*sacct).stdout.split(), "sacct"))

    for job, key in [(shrunk, "gpu_energy_j"), (shared, "gpu_energy_at_most_j")]:
        assert noted(job) == {f"{key}={report(cluster, job)['energy_j']:.0f}"}

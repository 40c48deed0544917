"""Jobs wait for power in real Slurm's queue. The GPUs are simulated."""

import json

import pytest

from rig import uniform_nodes, wait_until
from rig.budget import Budget, budget_setup, one_rack
from rig.queue import set_up_queue, submit, wait_for_licence, watts_of

# Six GPUs at their minimum and three base loads take 1500 W. A floor is 300 W more, so three
# GPUs can have theirs, or one its target of 1000 W.
RACK = one_rack(2400, "n[1-3]")
SITE_S_OWN = """
function slurm_job_submit(request, partitions, uid)
  if request.name == "banned" then return slurm.ERROR end
  request.comment = "seen"
  return slurm.SUCCESS
end
function slurm_job_modify(request, record, partitions, uid)
  return slurm.SUCCESS
end
return slurm.SUCCESS -- the end
--[[ Ask us before you change this. ]]
"""


def start(start_cluster, **more):
    budget = Budget(start_cluster(**budget_setup(RACK, nodes=uniform_nodes(3, 2), **more)))
    set_up_queue(budget.cluster)
    return budget


@pytest.fixture
def budget(start_cluster):
    budget = start(start_cluster)
    yield budget
    budget.check_raises()


def queue_findings(budget):
    findings = json.loads(budget.attempt("doctor --json").stdout)["findings"]
    return [it["message"] for it in findings if it["kind"] == "queue"]


def test_it_is_suggested_set_up_beside_a_site_s_script_and_checked(start_cluster):
    own = {
        "etc": {"slurm/job_submit.lua": SITE_S_OWN},
        "slurm_conf": "JobSubmitPlugins=lua\nLicenses=matlab:2",
    }
    budget = Budget(
        cluster := start_cluster(**budget_setup(RACK, nodes=uniform_nodes(3, 2), **own))
    )
    jobs = [budget.start_job(node) for node in ("n1", "n2")]
    assert "gpupower setup --queue" in budget.refused("status")
    for job in jobs:
        cluster.end_job(job)

    set_up_queue(cluster)
    assert queue_findings(budget) == []
    assert "all that gpupower needs" in budget.attempt("setup --queue").stdout
    assert cluster.run("srun", "-J", "banned", "true", check=False).returncode
    job = cluster.start_job("--gres=gpu:2", "--licenses=matlab:1")
    shown = cluster.run("squeue", "-h", "-j", str(job), "-o", "%k %W").stdout
    assert shown.split() == ["seen", "matlab:1,gpu_watts:600"]
    assert "Running jobs hold 600 W of 900 W" in budget.attempt("status").stdout

    conf = cluster.etc / "slurm/slurm.conf"
    conf.write_text(conf.read_text().replace(",bf_licenses", ""))
    assert "lacks bf_licenses" in queue_findings(budget)[0]


def test_every_kind_of_job_waits_and_none_starts_beneath_its_floor(budget):
    cluster = budget.cluster
    first = cluster.start_job("-N3", "--gres=gpu:1")
    array = cluster.sbatch("--array=0-3", "--gres=gpu:2")
    wait_for_licence(cluster, array)
    srun = cluster.spawn("srun", "-J", "s", "--gpus=2", "true", user="alice")
    salloc = cluster.spawn("salloc", "-J", "a", "--gres=gpu:1", "true", user="alice")
    exclusive = cluster.sbatch("--exclusive", "--gres=gpu:1")
    parts = cluster.sbatch("--gres=gpu:1", ":", "--gres=gpu:2")
    assert [watts_of(cluster, it) for it in (array, exclusive)] == [600, 600]
    wait_until(lambda: watts_of(cluster, parts) == 300 + 600, "the later part's licence")
    cluster.run("srun", "true", user="bob")
    assert (srun.poll(), salloc.poll()) == (None, None)
    # A user cannot take the licence off.
    cluster.run("scontrol", "update", f"job={exclusive}", "licenses=", user="alice", check=False)
    assert watts_of(cluster, exclusive) == 600

    cluster.end_job(first)
    cluster.wait_idle()
    assert (srun.wait(), salloc.wait()) == (0, 0)
    runs = budget.do("jobs")["jobs"]
    gpus = [gpu for run in runs for gpu in budget.do(f"job {run['job_id']} --timeline")["gpus"]]
    assert len(runs) == 10
    assert not [gpu for gpu in gpus if gpu["starved"]]


def test_a_strict_job_waits_for_its_target_and_a_hopeless_one_is_told(budget):
    cluster = budget.cluster
    hopeless = cluster.run("srun", "-N2", "--gres=gpu:2", "true", user="alice", check=False)
    assert "could never start" in hopeless.stderr
    assert "1200 W" in hopeless.stderr

    first = cluster.start_job("--gres=gpu:1")
    strict = submit(cluster, "--gres=gpu:1", "--gpu-power-strict")
    wait_for_licence(cluster, strict)
    age = ["squeue", "-h", "-j", str(strict), "-O", "SubmitTime,RestartCnt"]
    submitted = cluster.run(*age).stdout
    cluster.end_job(first)
    cluster.wait_state(strict, "RUNNING")
    assert cluster.run(*age).stdout == submitted
    cluster.end_job(strict)

    # Equals would share alike, and the licence has promised the strict job more.
    cluster.start_job("--nodelist=n1", "--gres=gpu:1")
    cluster.start_job("--nodelist=n2", "--gres=gpu:1", "--gpu-power-strict", "--gpu-power-cap=800")
    budget.settles(n1=[200, 500], n2=[200, 800])


def test_a_cut_holds_back_only_the_jobs_that_would_run_into_it(budget):
    cluster = budget.cluster
    cut = budget.do("domain set rack --limit 1800W --at +30m --for 1h")["cut_id"]
    long = submit(cluster, "--gres=gpu:2", "--time=60")
    wait_for_licence(cluster, long)
    assert cluster.end_job(cluster.start_job("--gres=gpu:2", "--time=10")) == "COMPLETED"
    assert cluster.end_job(cluster.start_job("--gres=gpu:1", "--time=60")) == "COMPLETED"
    assert cluster.job_state(long) == "PENDING"
    budget.do(f"domain reset rack --cut {cut}")
    cluster.wait_state(long, "RUNNING")


@pytest.mark.parametrize("with_cut", [False, True])
def test_backfill_lets_only_a_short_job_pass_a_large_one(budget, with_cut):
    cluster = budget.cluster
    if with_cut:
        budget.do("domain set rack --limit 1800W --at +10h --for 1h")
    first = cluster.start_job("--gres=gpu:1", "--time=30")
    large = submit(cluster, "-N3", "--gres=gpu:1", "--time=60")
    wait_for_licence(cluster, large)
    if with_cut:
        wait_until(lambda: "watts-next" in cluster.run("sinfo", "-T").stdout, "its reservation")
    long = submit(cluster, "--gres=gpu:1", "--time=120")
    short = submit(cluster, "--gres=gpu:1", "--time=5")
    cluster.wait_state(short, "RUNNING")
    assert cluster.job_state(long) == "PENDING"
    cluster.end_job(short)
    cluster.end_job(first)
    cluster.wait_state(large, "RUNNING")


def test_jobs_start_and_wait_while_the_server_is_down(budget):
    cluster = budget.cluster
    cluster.server.stop()
    first = cluster.start_job("--gres=gpu:2")
    second = submit(cluster, "--gres=gpu:2")
    wait_for_licence(cluster, second)
    cluster.end_job(first)
    cluster.wait_state(second, "RUNNING")
    cluster.server.start()

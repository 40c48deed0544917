"""The commands that show jobs and simulated GPUs, as admins and users run them."""

import json
import re
from datetime import UTC, datetime

from rig import Fault, Gpu, Node, uniform_nodes, wait_until
from rig.jobs import enforced, groups, report, srun

MAX_Q = "--gpu-power-profile=max-q"
MIXED = [Node("n1", [Gpu("B200")] * 2), Node("n2", [Gpu("H100")] * 2)]


def failure(cluster, *arguments, user="root"):
    failed = cluster.run("gpupower", *arguments, user=user, check=False)
    assert failed.stdout == ""
    assert failed.stderr
    return failed.returncode


def test_job_shows_each_gpu_during_and_after(start_either):
    cluster = start_either(nodes=MIXED)
    job = cluster.start_job("-N2", "--gres=gpu:1", "--gpu-power-profile=max-q-training")
    expected = [("n1", 850, "MAX_Q,LLM_TRAINING"), ("n2", 595, "")]
    during = report(cluster, job, user="alice")
    assert (during["state"], enforced(cluster, job)) == ("running", expected)
    assert during["energy_j"] != 0
    cluster.end_job(job)

    after = report(cluster, job, user="alice")
    assert (after["job_id"], after["user"], after["state"]) == (job, "alice", "ended")
    assert enforced(cluster, job) == expected
    for gpu in after["gpus"]:
        assert gpu["uuid"] == cluster.gpus.by_minor(gpu["node"], 0).uuid
        assert gpu["requested_profiles"] == ["MAX_Q", "LLM_TRAINING"]
        assert min(gpu["energy_j"], gpu["mean_power_w"], gpu["throttled_s"]) > 0
    text = cluster.run("gpupower", "job", str(job), user="alice").stdout
    assert re.search(r"n1 +1 +NVIDIA B200 +MAX_Q,LLM_TRAINING .*850 W", text)
    assert re.search(r"n2 +1 +NVIDIA H100.* 595 W", text)
    assert "no firmware profile" in text


def test_a_running_jobs_energy_comes_from_the_agent(start_either):
    cluster = start_either(agents=True, gpupower_toml='agent.interval = "200ms"')
    job = cluster.start_job("--gpus=1", MAX_Q)
    first = wait_until(lambda: report(cluster, job)["energy_j"], "a first reading")
    wait_until(lambda: report(cluster, job)["energy_j"] > first, "a later reading")
    cluster.end_job(job)


def test_job_tells_a_bad_id_from_an_unknown_one(start_either):
    cluster = start_either()
    for user in ("root", "alice"):
        for unknown in ("999", "999_1", "999+1"):
            assert failure(cluster, "job", unknown, user=user) == 1
    for bad in ("abc", "1_", "../1", "99999999999"):
        assert failure(cluster, "job", bad) == 2


def test_users_see_only_their_own_jobs(start_either):
    cluster = start_either()
    jobs = {user: srun(cluster, "--gpus=1", MAX_Q, user=user).job for user in ("alice", "bob")}
    array = cluster.sbatch("--array=1", "--gpus=1", user="alice")
    cluster.wait_idle()
    assert report(cluster, jobs["bob"], user="bob")["user"] == "bob"
    for name in (str(jobs["alice"]), f"{array}_1"):
        assert failure(cluster, "job", name, user="bob") == 1
    assert [run["job_id"] for run in cluster.gpupower("jobs", user="bob")["jobs"]] == [jobs["bob"]]
    assert cluster.gpupower("jobs", "--user=alice", user="bob")["jobs"] == []
    assert len(cluster.gpupower("jobs")["jobs"]) == 3
    readable = ["grep", "-rls", "alice", cluster.state]
    assert cluster.run(*readable).stdout
    assert cluster.run(*readable, user="bob", check=False).stdout == ""


def test_jobs_filters_by_user_account_profile_and_time(start_either):
    cluster = start_either()
    first = srun(cluster, "--gpus=1", "-A", "Physics", "--gpu-power-profile=max-q-training").job
    between = datetime.now(UTC).isoformat()
    second = srun(cluster, "--gpus=1", "-A", "chem", MAX_Q, user="bob").job
    third = cluster.start_job("--gpus=1")
    for options, expected in {
        "": [third, second, first],
        "--user alice": [third, first],
        "--user nobody": [],
        "--account Physics": [first],
        "--account (null)": [],
        "--profile MAX_Q": [second, first],
        "--profile llm-training": [first],
        "--profile max-q --user bob": [second],
        f"--since {between}": [third, second],
        f"--until {between}": [first],
        "--since 1h": [third, second, first],
        "--since now": [third],
        "--until 2001-01-01": [],
        "--limit 1 --profile max-q": [second],
    }.items():
        listed = cluster.gpupower("jobs", *options.split())["jobs"]
        assert [run["job_id"] for run in listed] == expected, options
    assert failure(cluster, "jobs", "--profile=fast") == 2
    assert failure(cluster, "jobs", "--since=soon") == 2
    cluster.end_job(third)


def test_gpus_shows_what_each_gpu_has_now(start_either):
    cluster = start_either(nodes=MIXED)
    job = cluster.start_job("-N2", "--gres=gpu:1", MAX_Q)

    def compare():
        keys = ("node", "index", "uuid", "model", "limit_w", "enforced_profiles")
        shown = cluster.gpupower("gpus")["gpus"]
        assert [tuple(gpu[key] for key in keys) for gpu in shown] == [
            (gpu.node, gpu.index, gpu.uuid, gpu.name, gpu.limit_w, gpu.enforced_profiles)
            for gpu in cluster.gpus.all()
        ]
        return [(gpu["jobs"], gpu["group"] is not None) for gpu in shown]

    assert compare() == [([], False), ([job], cluster.setup.server)] * 2
    text = cluster.run("gpupower", "gpus").stdout
    assert re.search(rf"n1 +1 +NVIDIA B200 +MAX_Q +850 W +{job}\b", text)
    for hostlist, nodes in {"n2": {"n2"}, "n[1-2]": {"n1", "n2"}}.items():
        assert {gpu["node"] for gpu in cluster.gpupower("gpus", "-n", hostlist)["gpus"]} == nodes
    assert failure(cluster, "gpus", "-n", "n[1-") == 2
    cluster.end_job(job)
    assert compare() == [([], False)] * 4


def test_gpus_names_a_node_that_it_does_not_know(start_either):
    cluster = start_either()
    srun(cluster, "--gpus=1")
    answer = cluster.run("gpupower", "gpus", "-n", "n9", check=False)
    assert (answer.returncode, "n9" in answer.stderr) == (1, True)


def test_any_user_learns_what_the_profiles_do_here(start_either):
    cluster = start_either(nodes=MIXED)
    assert "llm-training" in cluster.run("gpupower", "profiles", user="bob").stdout
    srun(cluster, "-N2", "--gres=gpu:1")
    for user in ("root", "bob"):
        shown = cluster.gpupower("profiles", user=user)
        (max_q,) = [profile for profile in shown["profiles"] if profile["name"] == "MAX_Q"]
        effects = [(it["offered"], it["limit_w"], it["conflicts"]) for it in max_q["models"]]
        assert effects == [(True, 850, ["MAX_P", "NETWORK", "BALANCED", "HPC"]), (False, 595, [])]
        assert len(cluster.gpupower("gpus", user=user)["gpus"]) == 4
    for name in [profile["option"] for profile in shown["profiles"]] + list(shown["pairs"]):
        cluster.run("sbatch", "--test-only", f"--gpu-power-profile={name}", "--wrap=true")


def test_a_job_has_one_group_while_it_runs(cluster):
    job = cluster.start_job("-N2", "--gres=gpu:1", "--gpu-power-profile=max-q-training")
    (group,) = cluster.gpupower("resource-group", "list", user="bob")["resource_groups"]
    assert (group["external_id"], group["resource_names"]) == (job, ["n1", "n2"])
    # DPS numbers profiles from 3.
    assert (group["workload_profile_ids"], group["policy_bundle"]) == ([4, 10], "MaxQ")
    held = {gpu["group"] for gpu in cluster.gpupower("gpus")["gpus"]}
    assert held == {None, group["group_name"]}
    assert group["group_name"] in cluster.run("gpupower", "resource-group", "list").stdout
    cluster.end_job(job)
    assert groups(cluster) == []


def test_probe_dumps_nvml_and_changes_nothing(start_cluster):
    cluster = start_cluster(nodes=uniform_nodes(1, gpus=2), server=False)
    cluster.gpus.set("n1", 0, persistence=True, limit_w=640, profiles=["MAX_Q", "HPC"])
    cluster.gpus.remember("n1")
    on_n1 = {"SLURMD_NODENAME": "n1"}
    keys = ("index", "uuid", "minor", "min_w", "max_w", "limit_w", "persistence")
    keys += ("requested_profiles", "enforced_profiles")
    for user in ("root", "alice"):
        dump = json.loads(
            cluster.run("gpupower-hook", "probe", "--json", user=user, env=on_n1).stdout
        )
        for shown, gpu in zip(dump["gpus"], cluster.gpus.on("n1"), strict=True):
            assert [shown[key] for key in keys] == [getattr(gpu, key) for key in keys]
            assert shown["slurm_indices"] == [gpu.minor]

    cluster.gpus.inject("n1", Fault.lost_gpu(), gpu=1)
    probed = cluster.run("gpupower-hook", "probe", env=on_n1, check=False)
    assert (probed.returncode, "GPU 1 cannot be opened" in probed.stdout) == (1, True)
    assert cluster.gpus.on("n1")[0].uuid in probed.stdout
    cluster.gpus.inject("n1", Fault.no_driver())
    probed = cluster.run("gpupower-hook", "probe", env=on_n1, check=False)
    assert (probed.returncode, "driver" in probed.stderr) == (1, True)
    assert (cluster.gpus.writes(), list(cluster.state.iterdir())) == ([], [])

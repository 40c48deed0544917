"""Applying, reading back, restoring and metering, over each kind of simulated GPU and driver."""

import pytest

from rig import Fault, Gpu, Hook, Library, Node, uniform_nodes, wait_until
from rig.jobs import enforced, report, srun, told

MAX_Q = "--gpu-power-profile=max-q"
ONE_GPU = uniform_nodes(1, gpus=1)
GPU = ("n1", 0)


def warning(ran):
    (line,) = [line for line in ran.told if "warning" in line]
    return line


def test_each_difference_is_a_warning_and_stops_a_strict_job(start_either):
    cluster = start_either(nodes=[Node("n1", [Gpu("B200")]), Node("n2", [Gpu("H100")])])
    for node, option, got, words in [
        ("n1", "--gpu-power-cap=50", (200, ""), "clamped to 200 W"),
        ("n1", "--gpu-power-cap=5000", (1000, ""), "clamped to 1000 W"),
        ("n1", "--gpu-power-profile=max-q,hpc", (850, "HPC"), "lost the arbitration"),
        ("n1", "--gpu-power-profile=max-q,compute", (850, "MAX_Q"), "COMPUTE is not enforced"),
        ("n2", f"{MAX_Q},llm-training", (595, ""), "no firmware profile"),
    ]:
        ran = srun(cluster, "-w", node, "--gpus=1", option)
        assert (ran.status, len(ran.told), words in warning(ran)) == (0, 2, True), ran.stderr
        assert enforced(cluster, ran.job) == [(node, *got)]
        assert any(words in notice for notice in report(cluster, ran.job)["notices"])

        strict = srun(cluster, "-w", node, "--gpus=1", option, "--gpu-power-strict")
        assert (strict.status != 0, strict.during) == (True, None), option
        assert words in warning(strict)


def test_a_strict_batch_job_fails_with_the_reason_and_drains_nothing(start_either):
    cluster = start_either(nodes=uniform_nodes(1, model="A100"))
    options = ["--gpus=1", "--gpu-power-profile=llm-training", "--gpu-power-strict"]
    jobs = [cluster.sbatch(*options, *more, script="echo ran") for more in ([], ["--export=NONE"])]
    for job in jobs:
        assert cluster.wait_job(job) == "FAILED"
        assert "ran" not in cluster.output(job).splitlines()
        assert any("no firmware profile" in line for line in told(cluster.output(job)))
    assert cluster.node_states() == {"n1": "idle"}


def test_a_second_nodes_trouble_is_told_and_stops_a_strict_job(cluster):
    cluster.gpus.inject("n2", Fault.no_permission())
    ran = srun(cluster, "-N2", "--gres=gpu:1", MAX_Q)
    assert (ran.status, ran.during) == (0, {GPU: (850, "MAX_Q")})
    assert any(line.startswith("n2: warning") and "NVML failed" in line for line in ran.told)
    strict = cluster.run(
        "srun", "-N2", "--gres=gpu:1", MAX_Q, "--gpu-power-strict", "true", check=False
    )
    assert strict.returncode != 0


def test_a_share_is_of_each_gpus_own_default(start_cluster):
    cluster = start_cluster(nodes=[Node("n1", [Gpu("A100"), Gpu("H100"), Gpu("B200")])])
    ran = srun(cluster, "--gres=gpu:3", "--gpu-power-cap=50%")
    assert ran.during == {("n1", 1): (200, ""), ("n1", 2): (350, ""), ("n1", 0): (500, "")}
    assert ran.told == ["n1: 1 GPU at 200 W; 1 GPU at 350 W; 1 GPU at 500 W"]


@pytest.mark.parametrize("library", [Library.CURRENT, Library.NO_UPDATE_CALL])
def test_the_sites_settings_come_back(start_either, library):
    cluster = start_either(nodes=ONE_GPU, library=library)
    cluster.gpus.set(*GPU, persistence=True, limit_w=612.5, profiles=["MAX_P", "LLM_INFERENCE"])
    cluster.gpus.remember("n1")
    ran = srun(cluster, "--gpus=1", "--gpu-power-profile=max-q-training", "--gpu-power-cap=400")
    assert ran.during == {GPU: (400, "MAX_Q,LLM_TRAINING")}
    assert cluster.gpus.changes(["limit_w", "requested_profiles", "persistence"]) == []
    ran = srun(cluster, "--gpus=1", "--gpu-power-cap=400")
    assert ran.during == {GPU: (400, "MAX_P,LLM_INFERENCE")}


def test_no_job_lifts_a_gpu_above_the_sites_limit(start_either):
    cluster = start_either(nodes=[Node("n1", [Gpu(limit_w=600)])])
    for option in ("--gpu-power-cap=900", "--gpu-power-profile=max-p", MAX_Q):
        ran = srun(cluster, "--gpus=1", option)
        assert "clamped to 600 W" in warning(ran)
    assert [event for event in cluster.gpus.writes() if event.what == "limit_w"] == []

    # What the site sets between two jobs is what the second one finds.
    cluster.gpus.set(*GPU, limit_w=950)
    cluster.gpus.remember("n1")
    assert srun(cluster, "--gpus=1", "--gpu-power-cap=900").during == {GPU: (900, "")}


def test_persistence_mode_is_on_only_while_a_setting_is_held(start_cluster):
    cluster = start_cluster(nodes=ONE_GPU)
    srun(cluster, "--gpus=1", MAX_Q)
    first, *between, last = [(event.what, event.new) for event in cluster.gpus.writes()]
    assert (first, last) == (("persistence", True), ("persistence", False))
    assert {what for what, _ in between} == {"limit_w", "profiles"}


def test_the_update_call_comes_first_and_the_older_pair_stands_in(start_cluster):
    cluster = start_cluster(nodes=ONE_GPU)
    for fault in (
        Fault.error(999).on("SetRequestedProfiles", "ClearRequestedProfiles"),
        Fault.error(3).on("UpdateProfiles"),
        Fault.error(13).on("UpdateProfiles"),
    ):
        cluster.gpus.set(*GPU, persistence=True)
        cluster.gpus.remember("n1")
        cluster.gpus.inject("n1", fault)
        assert srun(cluster, "--gpus=1", MAX_Q).during == {GPU: (850, "MAX_Q")}
        assert cluster.gpus.altered() == {}
        cluster.gpus.clear_faults()


def test_a_driver_without_profiles_still_gives_the_bundles_limit(start_either):
    cluster = start_either(nodes=ONE_GPU, library=Library.NO_PROFILES)
    ran = srun(cluster, "--gpus=1", MAX_Q)
    assert (ran.status, ran.during) == (0, {GPU: (850, "")})
    assert ran.told == ["n1: 1 GPU at 850 W"]
    (gpu,) = report(cluster, ran.job)["gpus"]
    assert (gpu["requested_profiles"], gpu["enforced_profiles"]) == (["MAX_Q"], [])


def test_the_record_holds_what_was_read_back(start_either):
    cluster = start_either(nodes=ONE_GPU)
    cluster.gpus.inject("n1", Fault.ignored_writes())
    ran = srun(cluster, "--gpus=1", MAX_Q)
    assert enforced(cluster, ran.job) == [("n1", 1000, "")]
    assert ran.told[0] == "n1: 1 GPU at 1000 W"
    assert "warning" in ran.told[1]
    cluster.gpus.clear_faults()

    cluster.gpus.set_out_of_band_limit(*GPU, 500)
    ran = srun(cluster, "--gpus=1", "--gpu-power-cap=700")
    assert enforced(cluster, ran.job) == [("n1", 500, "")]
    assert "500 W" in warning(ran)
    assert cluster.gpus.altered() == {}


def test_a_gpu_without_the_limit_getter_is_still_capped(start_cluster):
    cluster = start_cluster(nodes=[Node("n1", [Gpu(limit_w=900)])])
    cluster.gpus.inject("n1", Fault.no_limit_getter())
    assert srun(cluster, "--gpus=1", "--gpu-power-cap=400").during == {GPU: (400, "")}


def wait_drawn(cluster, index, joules):
    goal = cluster.gpus.on("n1")[index].energy_j + joules
    wait_until(lambda: cluster.gpus.on("n1")[index].energy_j > goal, f"{joules} J to be drawn")


def test_energy_is_the_counters_advance_during_the_job(start_either):
    cluster = start_either(nodes=uniform_nodes(1, gpus=2))
    cluster.gpus.set("n1", 1, demand_w=300)
    before = cluster.gpus.on("n1")
    job = cluster.start_job("--gpus=2", "--gpu-power-cap=500")
    first = cluster.gpus.on("n1")
    wait_drawn(cluster, 0, 500)
    last = cluster.gpus.on("n1")
    cluster.end_job(job)
    after = cluster.gpus.on("n1")

    shown = report(cluster, job)
    capped, light = shown["gpus"]
    for index, gpu in enumerate(shown["gpus"]):
        for key in ("energy_j", "throttled_s"):
            a, b, c, d = (getattr(gpus[index], key) for gpus in (before, first, last, after))
            assert c - b - 0.01 <= gpu[key] <= d - a + 0.01
    assert shown["energy_j"] == pytest.approx(capped["energy_j"] + light["energy_j"])
    assert light["mean_power_w"] == pytest.approx(300, rel=0.15)
    assert 450 < capped["mean_power_w"] < 1000
    assert (capped["throttled_s"] > 0.9, light["throttled_s"]) == (True, 0)


def test_a_reset_or_missing_counter_is_marked(start_either):
    cluster = start_either(nodes=uniform_nodes(1, gpus=3))
    cluster.gpus.inject("n1", Fault.no_energy_counter(), gpu=1)
    job = cluster.start_job("--gpus=3")
    gate = cluster.hooks.gate(Hook.EPILOG)
    (cluster.work / f"job-{job}.end").touch()
    gate.wait_reached()
    cluster.gpus.reset_counters("n1", 0)
    gate.open()
    cluster.wait_job(job)
    shown = report(cluster, job)
    reset, missing, sound = shown["gpus"]
    for gpu, gap in ((reset, "reset"), (missing, "missing")):
        assert (gpu["energy_j"], gpu["mean_power_w"], gpu["energy_gap"]) == (None, None, gap)
    assert (shown["energy_j"], sound["energy_j"] > 0) == (None, True)
    text = cluster.run("gpupower", "job", str(job)).stdout
    assert all(word in text for word in ("counter reset", "missing", "at least"))


def test_the_report_has_the_last_limit_that_was_enforced(start_either):
    cluster = start_either(nodes=uniform_nodes(1, gpus=2))
    job = cluster.start_job("--gpus=2", MAX_Q)
    cluster.gpus.set("n1", 0, limit_w=1000, profiles=[])
    cluster.end_job(job)
    assert enforced(cluster, job) == [("n1", 1000, ""), ("n1", 850, "MAX_Q")]


def test_a_passing_failure_to_list_the_profiles_leaves_no_trace(start_cluster):
    cluster = start_cluster(nodes=ONE_GPU)
    cluster.gpus.inject("n1", Fault.error(999).on("GetProfilesInfo"))
    job = cluster.start_job("--gpus=1", MAX_Q)
    assert cluster.gpus.altered() == {GPU: (850, "")}
    cluster.gpus.clear_faults()
    cluster.end_job(job)
    assert cluster.gpus.changes(["limit_w", "persistence"]) == []
    assert srun(cluster, "--gpus=1", MAX_Q).during == {GPU: (850, "MAX_Q")}


def test_a_gpu_that_refuses_a_write_does_not_cost_the_others_theirs(start_cluster):
    cluster = start_cluster(nodes=uniform_nodes(1, gpus=3))
    cluster.gpus.inject("n1", Fault.no_permission(), gpu=0)
    cluster.gpus.inject("n1", Fault.error(999).on("Profiles_v1"), gpu=1)
    ran = srun(cluster, "--gpus=3", MAX_Q)
    assert ran.during == {("n1", 2): (850, ""), ("n1", 0): (850, "MAX_Q")}
    assert enforced(cluster, ran.job) == [("n1", 1000, ""), ("n1", 850, ""), ("n1", 850, "MAX_Q")]

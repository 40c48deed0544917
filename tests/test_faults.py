"""Lost hooks, outages, damaged files and simulated NVML faults cost neither a job nor a node."""

import json
import os
import signal
import sqlite3
import subprocess
from contextlib import closing

import pytest

from rig import Fault, Hook, uniform_nodes, wait_until
from rig.jobs import enforced, groups, report, srun, told, wait_released
from rig.locks import locked
from rig.paths import built

MAX_Q = "--gpu-power-profile=max-q"
HELD = (850, "MAX_Q")
ONE = ("-w", "n1", "--gpus=1", MAX_Q)
GPU = ("n1", 0)
SHORT_DEADLINE = 'hook.deadline = "3s"'


def warned(ran, words):
    return any("warning" in line and words in line for line in ran.told)


def assert_next_job_repairs(cluster):
    ran = srun(cluster, "-w", "n1", "--gpus=1")
    assert (ran.status, ran.during, ran.told) == (0, {}, [])


def test_repeated_hooks_change_nothing(start_either):
    cluster = start_either()
    for hook in Hook:
        cluster.hooks.repeat(hook)
    ran = srun(cluster, *ONE)
    assert (ran.during, len(ran.told)) == ({GPU: HELD}, 1)
    assert len(cluster.gpus.writes()) == 2 * 3  # Three settings, there and back.
    (run,) = cluster.gpupower("jobs")["jobs"]
    assert (len(run["gpus"]), run["notices"]) == (1, [])
    wait_released(cluster)


def test_lost_controller_hooks_change_nothing(cluster):
    cluster.hooks.lose(Hook.PROLOG_SLURMCTLD)
    cluster.hooks.lose(Hook.EPILOG_SLURMCTLD)
    ran = srun(cluster, "-N2", "--gres=gpu:1", MAX_Q)
    assert enforced(cluster, ran.job) == [("n1", *HELD), ("n2", *HELD)]
    assert (groups(cluster), report(cluster, ran.job)["state"]) == ([], "ended")


def test_after_a_lost_prolog_the_user_is_told_and_epilog_spares_the_neighbour(start_either):
    cluster = start_either()
    neighbour = cluster.start_job(*ONE)
    cluster.hooks.lose(Hook.PROLOG)
    ran = srun(cluster, *ONE)
    assert (ran.status, warned(ran, "not applied")) == (0, True)
    assert srun(cluster, *ONE, "--gpu-power-strict").during is None
    assert cluster.gpus.altered() == {GPU: HELD}
    shown = report(cluster, ran.job)
    assert (shown["partial"], len(shown["gpus"]), shown["energy_j"]) == (True, 1, None)
    cluster.end_job(neighbour)


def test_the_next_prolog_repairs_what_a_lost_epilog_left(start_either):
    cluster = start_either(nodes=uniform_nodes(1, gpus=2))
    cluster.gpus.set("n1", 1, persistence=True, limit_w=900)
    cluster.gpus.remember("n1")
    cluster.hooks.lose(Hook.EPILOG)
    lost = srun(cluster, *ONE).job
    assert srun(cluster, "--gpus=1", "--gpu-power=880").during == {GPU: (880, "")}
    cluster.hooks.restore()
    assert_next_job_repairs(cluster)
    shown = report(cluster, lost)
    assert (shown["state"], "Epilog was lost" in shown["notices"][0]) == ("ended", True)
    wait_released(cluster)


def test_a_lost_epilogs_other_gpus_are_repaired_too(start_either):
    cluster = start_either(nodes=uniform_nodes(1, gpus=2))
    cluster.hooks.lose(Hook.EPILOG)
    srun(cluster, "--gpus=2", MAX_Q)
    cluster.hooks.restore()
    assert_next_job_repairs(cluster)


def test_the_agent_repairs_what_lost_epilogs_left(start_either):
    quick = 'agent.interval = "200ms"'
    cluster = start_either(nodes=uniform_nodes(1), agents=True, gpupower_toml=quick)
    cluster.hooks.lose(Hook.EPILOG)
    ran = srun(cluster, *ONE)
    assert ran.during == {GPU: HELD}
    wait_released(cluster)
    wait_until(lambda: report(cluster, ran.job)["energy_j"], "the job's figures")


def test_the_last_jobs_late_epilogs_do_not_release_the_next_job(start_either):
    cluster = start_either(nodes=uniform_nodes(1, gpus=1))
    cluster.hooks.lose(Hook.EPILOG)
    cluster.hooks.lose(Hook.EPILOG_SLURMCTLD)
    old = srun(cluster, "--gpus=1", "--gpu-power=400").job
    cluster.hooks.restore()
    new = cluster.start_job(*ONE)
    for hook in (Hook.EPILOG_SLURMCTLD, Hook.EPILOG, Hook.PROLOG_SLURMCTLD):
        assert cluster.call_hook(hook, old).returncode == 0
    assert (cluster.gpus.altered(), report(cluster, new)["state"]) == ({GPU: HELD}, "running")
    assert enforced(cluster, old) == [("n1", 400, "")]
    cluster.end_job(new)
    wait_released(cluster)


def test_a_cancelled_job_keeps_its_gpus_until_its_epilog(start_cluster):
    cluster = start_cluster(agents=True, gpupower_toml='server.reconcile_interval = "1s"')
    job = cluster.start_job(*ONE)
    witness = cluster.start_job("-w", "n2", "--gpus=1")
    gate = cluster.hooks.gate(Hook.EPILOG)
    cluster.run("scancel", str(job))
    gate.wait_reached()
    # The witness's release shows that the server has asked Slurm, and seen COMPLETING.
    cluster.hooks.lose(Hook.EPILOG)
    cluster.end_job(witness)
    wait_until(lambda: (witness, ["n2"]) not in groups(cluster), "a check against Slurm")
    assert (groups(cluster), cluster.gpus.altered()) == ([(job, ["n1"])], {GPU: HELD})
    gate.open()
    wait_released(cluster)


def test_jobs_run_through_an_outage_and_their_reports_arrive_later(cluster):
    across = cluster.start_job(*ONE)
    cluster.server.kill()
    cluster.end_job(across)
    within = srun(cluster, *ONE, "--gpu-power-strict")
    assert (within.during, within.told) == ({GPU: HELD}, ["n1: 1 GPU at 850 W with MAX_Q"])
    assert cluster.gpus.altered() == {}
    local = {job: report(cluster, job, user="alice")["energy_j"] for job in (across, within.job)}
    assert all(local.values())
    outlasting = cluster.start_job(*ONE)

    cluster.server.start()
    cluster.end_job(outlasting)
    stored = {run["job_id"]: run["energy_j"] for run in cluster.gpupower("jobs")["jobs"]}
    assert stored.pop(outlasting) > 0
    assert stored == local
    assert (groups(cluster), list(cluster.state.glob("n1/outbox/*"))) == ([], [])


def test_a_server_that_does_not_answer_stops_no_job(cluster):
    cluster.server.process.send_signal(signal.SIGSTOP)
    ran = srun(cluster, *ONE)
    assert (ran.status, ran.during, cluster.gpus.altered()) == (0, {GPU: HELD}, {})
    cluster.server.process.send_signal(signal.SIGCONT)
    assert_next_job_repairs(cluster)
    assert [run["state"] for run in cluster.gpupower("jobs")["jobs"]] == ["ended"] * 2
    wait_released(cluster)


def test_what_the_server_confirmed_survives_kill_9(cluster):
    ended = srun(cluster, *ONE).job
    running = cluster.start_job("-N2", "--gres=gpu:2", MAX_Q)
    before = (report(cluster, ended), groups(cluster), enforced(cluster, running))
    cluster.server.restart()
    assert (report(cluster, ended), groups(cluster), enforced(cluster, running)) == before
    cluster.end_job(running)
    assert [run["job_id"] for run in cluster.gpupower("jobs")["jobs"]] == [running, ended]
    wait_released(cluster)


def test_the_server_refuses_a_database_of_a_newer_release(cluster):
    job = srun(cluster, *ONE).job
    assert cluster.server.stop() == 0
    (path,) = [it for it in cluster.state.rglob("*") if it.suffix in (".db", ".sqlite")]
    with closing(sqlite3.connect(path)) as database:
        (version,) = database.execute("PRAGMA user_version").fetchone()
        database.execute(f"PRAGMA user_version = {version + 1}")
        with pytest.raises(RuntimeError, match=f"version {version + 1}"):
            cluster.server.start()
        database.execute(f"PRAGMA user_version = {version}")
    cluster.server.start()
    assert [run["job_id"] for run in cluster.gpupower("jobs")["jobs"]] == [job]


def test_nvml_trouble_at_prolog_is_told_and_stops_only_a_strict_job(start_either):
    cluster = start_either(nodes=uniform_nodes(1, gpus=1))
    for fault in (
        Fault.no_driver(),
        Fault.crash().on("nvmlInit"),
        Fault.no_permission(),
        Fault.lost_gpu(),
        Fault.crash().on("SetPowerManagementLimit"),
    ):
        cluster.gpus.inject("n1", fault)
        ran = srun(cluster, *ONE)
        assert (ran.status, ran.during, warned(ran, "NVML")) == (0, {}, True), (fault, ran.stderr)
        assert all(not gpu["enforced_profiles"] for gpu in report(cluster, ran.job)["gpus"])
        assert report(cluster, ran.job)["state"] == "ended"
        assert srun(cluster, *ONE, "--gpu-power-strict").during is None, fault
        assert srun(cluster, "--gpus=1").stderr == ""
        cluster.gpus.clear_faults()
    assert_next_job_repairs(cluster)


def test_a_missing_library_is_told(start_cluster):
    cluster = start_cluster(gpupower_toml='nvml.library = "/nowhere/libnvidia-ml.so.1"')
    ran = srun(cluster, *ONE)
    assert (ran.status, warned(ran, "/nowhere/libnvidia-ml.so.1")) == (0, True)
    wait_released(cluster)


def test_a_hang_halfway_through_prolog_is_told_and_undone(start_either):
    cluster = start_either(gpupower_toml=SHORT_DEADLINE)
    cluster.gpus.inject("n1", Fault.hang().on("UpdateProfiles"))
    job = cluster.start_job(*ONE)
    assert cluster.gpus.altered() == {GPU: (850, "")}
    cluster.gpus.clear_faults()
    assert cluster.end_job(job) == "COMPLETED"
    assert any("NVML failed" in line for line in told(cluster.output(job)))
    assert cluster.gpus.altered() == {}


@pytest.mark.parametrize(
    "fault",
    [Fault.hang(), Fault.crash(), Fault.lost_gpu(), Fault.no_permission()],
    ids=["hang", "crash", "lost", "no-permission"],
)
def test_nvml_trouble_at_epilog_is_repaired_by_the_next_prolog(start_cluster, fault):
    cluster = start_cluster(gpupower_toml=SHORT_DEADLINE)
    job = cluster.start_job(*ONE)
    cluster.gpus.inject("n1", fault)
    assert cluster.end_job(job) == "COMPLETED"
    assert (cluster.gpus.altered(), enforced(cluster, job)) == ({GPU: HELD}, [("n1", *HELD)])
    shown = report(cluster, job)
    assert (shown["state"], shown["energy_j"] != 0) == ("ended", True)
    cluster.gpus.clear_faults()
    assert_next_job_repairs(cluster)


def test_a_held_lock_delays_a_job_and_stops_none(start_either):
    cluster = start_either(gpupower_toml=SHORT_DEADLINE)
    job = cluster.start_job(*ONE)
    with locked(cluster.state / "n1/lock"):
        assert cluster.end_job(job) == "COMPLETED"
        writes = cluster.gpus.writes()
        ran = srun(cluster, "-w", "n1", "--gpus=2", "--gpu-power=400")
        assert (ran.status, warned(ran, "untouched")) == (0, True)
        assert cluster.gpus.writes() == writes
    assert_next_job_repairs(cluster)
    assert [run["state"] for run in cluster.gpupower("jobs")["jobs"]] == ["ended"] * 3


@pytest.mark.parametrize("damage", ["cut", "deleted"])
def test_a_damaged_record_still_restores_the_gpus(start_either, damage):
    cluster = start_either(nodes=uniform_nodes(1, gpus=2))
    cluster.gpus.set("n1", 1, persistence=True, limit_w=900)
    cluster.gpus.remember("n1")
    job = cluster.start_job(*ONE)
    neighbour = cluster.start_job("--gpus=1", "--gpu-power=400")
    record = cluster.state / "n1/record.json"
    if damage == "cut":
        record.write_bytes(record.read_bytes()[:100])
    else:
        record.unlink()
    assert cluster.end_job(job) == "COMPLETED"
    assert cluster.gpus.altered() == {("n1", 1): (400, "")}
    assert report(cluster, job)["energy_j"] > 0
    cluster.end_job(neighbour)
    wait_released(cluster)


def test_settings_that_cannot_be_saved_are_not_changed(start_cluster):
    cluster = start_cluster(server=False)
    (cluster.state / "n1").write_text("a file where the folder should be")
    ran = srun(cluster, *ONE)
    assert (ran.status, warned(ran, "not applied"), cluster.gpus.writes()) == (0, True, [])


def test_a_broken_config_is_named_and_drains_nothing(start_either):
    cluster = start_either()
    job = cluster.start_job(*ONE)
    config = cluster.etc / "gpupower/gpupower.toml"
    sound = config.read_text()
    config.write_text(f"\nstat_dir = 1\n{sound}")
    assert cluster.end_job(job) == "COMPLETED"
    ran = srun(cluster, *ONE)
    assert (ran.status, warned(ran, "line 2: unknown key `stat_dir`")) == (0, True)
    assert (ran.during, cluster.gpus.altered()) == ({GPU: HELD}, {})
    for folder in (cluster.state, cluster.folder / "var-lib/gpupower"):
        (folder / "last-good-config.json").unlink()
    ran = srun(cluster, *ONE)
    assert (ran.during, warned(ran, "line 2: unknown key `stat_dir`")) == ({}, True)
    assert srun(cluster, *ONE, "--gpu-power-strict").during is None
    assert srun(cluster, "--gpus=1").stderr == ""
    for command in (["gpupower", "jobs"], ["gpupowerd"], ["gpupower-hook", "probe"]):
        failed = cluster.run(*command, check=False)
        assert (failed.returncode, "line 2" in failed.stderr) == (2, True), command
    config.write_text(sound)
    assert_next_job_repairs(cluster)


def test_a_reboot_under_a_job_is_marked(start_either):
    cluster = start_either()
    job = cluster.start_job(*ONE)
    cluster.reboot("n1")
    assert cluster.end_job(job) == "COMPLETED"
    (gpu,) = report(cluster, job)["gpus"]
    assert (gpu["energy_j"], gpu["energy_gap"]) == (None, "reset")


@pytest.mark.parametrize("is_delivered", [True, False], ids=["delivered", "in-the-outbox"])
def test_a_record_that_a_power_cut_brings_back_spoils_no_final_figures(start_cluster, is_delivered):
    cluster = start_cluster(nodes=uniform_nodes(1, gpus=1))
    job = cluster.start_job(*ONE)
    record = cluster.state / "n1/record.json"
    stale = json.loads(record.read_text())
    stale["content"]["boot_id"] = "the boot before"
    if not is_delivered:
        cluster.server.kill()
    cluster.end_job(job)
    own_file = cluster.state / f"n1/jobs/{job}.json"
    final = own_file.read_text()
    record.write_text(json.dumps(stale))
    srun(cluster, *ONE)
    if not is_delivered:
        cluster.server.start()
        srun(cluster, *ONE)
    shown = report(cluster, job)
    assert (shown["notices"], shown["energy_j"] > 0, own_file.read_text()) == ([], True, final)


def test_epilog_slurmctld_does_not_wait_for_a_busy_server(cluster):
    def active():
        listed = cluster.gpupower("resource-group", "list")["resource_groups"]
        return ["DEACTIVATING" not in group["activation_status"].upper() for group in listed]

    # Slurm shows this job running, so only the hook can mark its group as ending.
    job = cluster.start_job(*ONE)
    assert active() == [True]
    cluster.server.process.send_signal(signal.SIGSTOP)
    try:
        hook = cluster.call_hook(Hook.EPILOG_SLURMCTLD, job)
    finally:
        cluster.server.process.send_signal(signal.SIGCONT)
    assert (hook.returncode, "within 0.25 s" in hook.stderr) == (0, True)
    assert cluster.call_hook(Hook.EPILOG_SLURMCTLD, job).returncode == 0
    wait_until(lambda: active() == [False], "the group to be ending")


def test_a_closed_stream_or_pipe_does_not_stop_the_hook(start_either):
    cluster = start_either(nodes=uniform_nodes(1, gpus=1))
    for hook in Hook:
        cluster.hooks.wrap(hook, 'exec "$HOOK" <&- >&- 2>&-')
    assert srun(cluster, *ONE).during == {GPU: HELD}
    wait_released(cluster)
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as pipe:
        assert subprocess.run([built("gpupower-hook"), "--help"], stdout=pipe).returncode == 0


def test_a_job_id_that_comes_round_again_is_a_new_run(start_either):
    cluster = start_either()
    for user, cap in (("alice", 400), ("alice", 400), ("bob", 500)):
        for hook in Hook:
            cluster.call_hook(hook, 900, user=user, env={"SPANK_GPUPOWER_CAP": str(cap)})
        shown = report(cluster, 900, user=user)
        assert (shown["user"], [gpu["limit_w"] for gpu in shown["gpus"]]) == (user, [cap])
    assert cluster.run("gpupower", "job", "900", user="alice", check=False).returncode == 1


def test_a_long_outages_outbox_arrives_whole(start_cluster):
    cluster = start_cluster(nodes=uniform_nodes(1, gpus=1))
    cluster.server.kill()
    jobs = range(1000, 1070)  # More than one report holds.
    for job in jobs:
        cluster.call_hook(Hook.PROLOG, job)
    cluster.call_hook(Hook.EPILOG, jobs[-1])
    (cluster.state / "n1/outbox/0-cut.json").write_text('{"version": 1, "con')
    cluster.server.start()
    cluster.agents["n1"].start()
    wait_until(lambda: not list(cluster.state.glob("n1/outbox/*.json")), "the outbox to empty")
    assert sorted(run["job_id"] for run in cluster.gpupower("jobs")["jobs"]) == list(jobs)
    assert groups(cluster) == []


def test_an_array_task_keeps_its_name_when_slurm_has_forgotten_it(start_either):
    cluster = start_either()
    array = cluster.sbatch("--array=4,5", *ONE)
    cluster.wait_idle()
    cluster.slurmctld.stop()
    for state in (cluster.folder / "spool/slurmctld").glob("job_state*"):
        state.unlink()
    cluster.slurmctld.start()
    assert cluster.run("squeue", "-h", "-t", "all").stdout == ""
    assert enforced(cluster, f"{array}_4") == [("n1", *HELD)]

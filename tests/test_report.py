"""Energy reports, retention and backups."""

import csv
import json
import shutil
import sqlite3
import stat
from contextlib import closing
from datetime import UTC, datetime

import pytest

from rig import Fault, Gpu, Node, uniform_nodes, wait_until

DRAW_W = 300
QUICK_AGENT = '[agent]\ninterval = "200ms"'


def draw_steadily(cluster, gpus):
    for node in cluster.nodes:
        for index in range(gpus):
            cluster.gpus.set(node, index, demand_w=DRAW_W)


def run_job(cluster, *options, user="alice"):
    job = cluster.sbatch(*options, script="sleep 1", user=user)
    assert cluster.wait_job(job) == "COMPLETED"
    return job


def rows(cluster, by, *options, user="root"):
    report = cluster.gpupower("report", "--by", by, *options, user=user)
    return {row["name"]: row for row in report["rows"]}


def joules(row):
    return row["energy_kwh"] * 3.6e6


def as_time(milliseconds):
    return datetime.fromtimestamp(milliseconds / 1000, UTC).isoformat()


def test_a_report_adds_up_the_jobs(start_cluster):
    cluster = start_cluster(nodes=uniform_nodes(2, gpus=2, model="B200"))
    draw_steadily(cluster, gpus=2)
    profiles = "--gpu-power-profile=max-q,llm-training"
    wide = cluster.gpupower("job", str(run_job(cluster, "-N2", "--gres=gpu:2", "-Aml", profiles)))
    cluster.gpus.inject("n2", Fault.no_energy_counter())
    run_job(cluster, "-wn2", "--gres=gpu:1", "--account==1+1,x", user="bob")

    users = rows(cluster, "user")
    assert (users["alice"]["jobs"], joules(users["alice"])) == (1, pytest.approx(wide["energy_j"]))
    assert users["alice"]["mean_power_w"] == pytest.approx(DRAW_W, rel=0.3)
    assert (users["bob"]["energy_kwh"], users["bob"]["mean_power_w"]) == (None, None)
    assert users["bob"]["unmeasured_gpu_hours"] == users["bob"]["gpu_hours"] > 0
    assert list(rows(cluster, "profile")) == ["MAX_Q,LLM_TRAINING", None]
    assert {name: row["jobs"] for name, row in rows(cluster, "node").items()} == {"n1": 1, "n2": 2}
    assert sum(row["jobs"] for row in rows(cluster, "pool").values()) == 2

    middle = as_time((wide["started_ms"] + wide["ended_ms"]) // 2)
    halves = [rows(cluster, "user", edge, middle)["alice"] for edge in ("--until", "--since")]
    assert sum(map(joules, halves)) == pytest.approx(wide["energy_j"])

    own = cluster.gpupower("report", "--by", "account", user="alice")
    assert ([row["name"] for row in own["rows"]], own["total"]["jobs"]) == (["ml"], 1)
    assert own["idle"] is None

    text = cluster.run("gpupower", "report", "--by", "user").stdout
    lines = {line.split()[0]: line.split() for line in text.splitlines() if line}
    assert (lines["bob"][3], lines["(idle)"][3]) == ("missing", "missing")
    assert lines["(all"][4].startswith(">=")
    assert "idle energy was not measured" in text

    sheet = csv.DictReader(cluster.run("gpupower", "report", "--csv").stdout.splitlines())
    energy = {row["account"]: row["energy_kwh"] for row in sheet}
    assert float(energy.pop("ml")) == pytest.approx(wide["energy_j"] / 3.6e6, abs=1e-6)
    assert energy == {"'=1+1,x": "", "(idle)": ""}

    cluster.gpupower("pool", "create", "chores")
    cluster.gpupower("pool", "default", "ml", "--aux", "chores")
    chore = cluster.start_job("-Aml")
    while_running = rows(cluster, "pool")["chores"]
    cluster.end_job(chore)
    assert rows(cluster, "pool")["chores"] == while_running
    assert (while_running["jobs"], while_running["gpu_hours"]) == (1, 0)
    assert len(cluster.gpupower("jobs")["jobs"]) == 2

    month = cluster.run("gpupower", "report", "--month", "2020-11", "--json", env={"TZ": "JST-9"})
    report = json.loads(month.stdout)
    assert (as_time(report["since_ms"]), report["rows"]) == ("2020-10-31T15:00:00+00:00", [])
    for bad in (
        "--month 2026-13",
        "--month 2026-11 --since 1h",
        "--since 1h --until 2h",
        "--by colour",
        "--csv --json",
    ):
        assert cluster.run("gpupower", "report", *bad.split(), check=False).returncode == 2


def test_running_requeued_and_idle_time_make_up_the_whole(start_cluster):
    cluster = start_cluster(
        nodes=uniform_nodes(1, gpus=2),
        gpupower_toml=QUICK_AGENT,
        slurm_conf="AuthInfo=cred_expire=5",
    )
    draw_steadily(cluster, gpus=2)
    cluster.agents["n1"].start()
    wait_until(lambda: cluster.gpupower("report")["idle"]["energy_kwh"], "idle energy")

    job = cluster.start_job("--gres=gpu:1")
    wait_until(lambda: rows(cluster, "user")["alice"]["energy_kwh"], "the running job's energy")
    cluster.run("scontrol", "requeue", str(job))
    cluster.wait_state(job, "PENDING")
    wait_until(lambda: rows(cluster, "user")["alice"]["jobs"] == 2, "the second run")
    cluster.end_job(job)
    runs = cluster.gpupower("jobs")["jobs"]
    alice = rows(cluster, "user")["alice"]
    assert (alice["jobs"], joules(alice)) == (
        2,
        pytest.approx(sum(run["energy_j"] for run in runs)),
    )

    # Every GPU draws the same all the time, so a job's energy in the idle row would raise its mean.
    assert cluster.gpupower("report")["idle"]["mean_power_w"] == pytest.approx(DRAW_W, rel=0.15)

    def stored_joules():
        with closing(sqlite3.connect(cluster.state / "gpupowerd.db")) as database:
            return database.execute("SELECT sum(joules) FROM idle").fetchone()[0]

    stored = wait_until(stored_joules, "the idle energy to be stored")
    cluster.agents["n1"].kill()
    cluster.server.restart()
    idle = cluster.gpupower("report")["idle"]
    assert joules(idle) >= stored * 0.999
    assert not idle["energy_complete"]


def test_a_shared_gpu_counts_once_also_without_a_server(start_cluster):
    cluster = start_cluster(
        nodes=[Node("n1", [Gpu("H100")], gres="gpu:1,shard:4")],
        slurm_conf="GresTypes=gpu,shard",
        gres_conf="Name=gpu File=/dev/nvidia0\nName=shard Count=4",
    )
    outer = cluster.start_job("--gres=shard:1")
    inner = run_job(cluster, "--gres=shard:1", user="bob")
    cluster.end_job(outer)
    whole_j, shared_j = (cluster.gpupower("job", str(job))["energy_j"] for job in (outer, inner))

    alone = cluster.work / "alone.toml"
    alone.write_text(f'state_dir = "{cluster.state}"')
    for options in ([], ["--config", str(alone)]):
        users = rows(cluster, "user", *options)
        assert joules(users["alice"]) + joules(users["bob"]) == pytest.approx(whole_j)
        assert joules(users["bob"]) == pytest.approx(shared_j / 2)
        assert list(rows(cluster, "user", *options, user="bob")) == ["bob"]
    assert joules(rows(cluster, "user", user="bob")["bob"]) == pytest.approx(shared_j / 2)
    assert "no server" in cluster.run("gpupower", "report", "--config", alone).stdout


def test_retention_deletes_what_has_ended_and_nothing_that_runs(start_cluster):
    cluster = start_cluster(nodes=uniform_nodes(1), gpupower_toml='[history]\nretention = "1d"')
    running = cluster.start_job("--gres=gpu:1")
    run_job(cluster, "--gres=gpu:1", user="bob")
    cluster.server.stop()
    with closing(sqlite3.connect(cluster.state / "gpupowerd.db")) as database, database:
        for table in ("runs", "holds"):
            earlier = "started_ms = started_ms - :ms, ended_ms = ended_ms - :ms"
            database.execute(f"UPDATE {table} SET {earlier}", {"ms": 2 * 86_400_000})
    cluster.server.start()
    wait_until(lambda: list(rows(cluster, "user")) == ["alice"], "bob's job to be deleted")
    assert [job["job_id"] for job in cluster.gpupower("jobs")["jobs"]] == [running]
    assert "history.retention" in cluster.run("gpupower", "report").stdout


def test_a_backup_of_the_running_server_restores(start_cluster):
    cluster = start_cluster(
        nodes=uniform_nodes(1), gpupower_toml='[server]\nadmins = ["bob"]\n' + QUICK_AGENT
    )
    kept = run_job(cluster, "--gres=gpu:1")
    # So that the backup comes in several pieces.
    with closing(sqlite3.connect(cluster.state / "gpupowerd.db")) as database, database:
        database.execute("CREATE TABLE ballast AS SELECT randomblob(2500000)")
    folder = cluster.work / "backups"
    folder.mkdir()
    folder.chmod(0o777)
    backup = folder / "backup.db"

    def refusal(file, user):
        result = cluster.run("gpupower", "backup", file, user=user, check=False)
        assert result.returncode == 1
        return result.stderr

    assert "permission denied" in refusal(backup, "alice")
    assert "cannot write" in refusal(cluster.state / "backup.db", "bob")
    assert cluster.gpupower("backup", "backups/backup.db", user="bob")["bytes"] > 2_500_000
    assert stat.S_IMODE(backup.stat().st_mode) == 0o600
    assert backup.stat().st_uid == int(cluster.run("id", "-u", user="bob").stdout)
    (folder / "link").symlink_to(folder / "elsewhere")
    for taken in (backup, folder / "link", folder):
        assert "exists" in refusal(taken, "root")
    assert sorted(path.name for path in folder.iterdir()) == ["backup.db", "link"]

    run_job(cluster, "--gres=gpu:1")
    cluster.server.kill()
    shutil.copy(backup, cluster.state / "gpupowerd.db")
    cluster.server.start()
    later = run_job(cluster, "--gres=gpu:1")
    assert [job["job_id"] for job in cluster.gpupower("jobs")["jobs"]] == [later, kept]
    with closing(sqlite3.connect(cluster.state / "gpupowerd.db")) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]

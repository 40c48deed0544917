"""A leader and a standby on a real MariaDB: failovers, outages of the database, and moves."""

import os
import signal
import tomllib
from contextlib import suppress

import pytest
import tomli_w

from rig import mariadb, wait_until
from rig.budget import Budget, budget_setup
from rig.jobs import report, srun
from rig.standby import LEADS, PORTS, STANDS_BY, Pair
from rig.waiting import TIMEOUT_S


@pytest.fixture
def budget(start_cluster):
    return Budget(start_cluster(**budget_setup()))


def wait_healthy(budget):
    wait_until(lambda: budget.attempt("status").returncode == 0, "a healthy cluster")


def test_the_standby_takes_over_a_killed_leader_with_all_that_was_acknowledged(budget):
    cluster = budget.cluster
    earlier = srun(cluster, "--gpus=1", "--gpu-power-profile=max-q").job
    before_move = report(cluster, earlier)
    pair = Pair(cluster)
    wait_healthy(budget)
    assert report(cluster, earlier) == before_move
    leader = pair.leader()
    assert [
        cluster.http("/metrics", port=port)[1].count(b"\ngpupower_leader 1") for port in PORTS
    ] == [1, 0]

    first = budget.start_job("n1")
    budget.do("pool create research --budget 2kW")
    budget.do("domain set rack --limit 1800W")
    budget.has(n1=600)
    leader.kill()
    assert pair.leader() is pair.other(leader)
    wait_healthy(budget)
    assert len(budget.status()["cuts"]) == 1
    assert budget.do("pool show research")
    budget.has(n1=600)

    budget.do("domain reset rack")
    second = budget.start_job("n2")
    budget.settles(n1=800, n2=800)
    leader.start()
    pair.wait_health(leader, STANDS_BY)
    assert pair.other(leader).stop() == 0
    assert pair.leader() is leader
    for job in (first, second):
        cluster.end_job(job)
        wait_until(lambda job=job: report(cluster, job)["state"] == "ended", "the job's record")
    budget.settles(n1=200, n2=200)
    restores = [server.log.read_text().count("from a backup") for server in pair.servers]
    assert restores == [1, 0], "only the move has loaded a backup"


def test_a_frozen_leader_that_comes_back_grants_nothing(budget):
    pair = Pair(budget.cluster)
    wait_healthy(budget)
    frozen = pair.leader()
    budget.start_job("n1")
    frozen.process.send_signal(signal.SIGSTOP)
    pair.wait_health(pair.other(frozen), LEADS)
    wait_healthy(budget)
    budget.do("domain set rack --limit 1800W")
    budget.has(n1=600)

    # It still believes in the uncut rack.
    writes = len(budget.cluster.gpus.writes())
    frozen.process.send_signal(signal.SIGCONT)
    pair.wait_health(frozen, STANDS_BY)
    assert "stops leading" in frozen.log.read_text()
    assert len(budget.status()["cuts"]) == 1
    assert len(budget.cluster.gpus.writes()) == writes
    budget.start_job("n2")
    budget.settles(n1=500, n2=300)


def test_while_the_database_is_away_nothing_rises_and_jobs_start(budget):
    cluster = budget.cluster
    pair = Pair(cluster)
    wait_healthy(budget)
    budget.start_job("n1")
    pair.database.kill()
    for server in pair.servers:
        pair.wait_health(server, STANDS_BY)
    assert "no gpupowerd leads" in budget.attempt("mode pause").stderr
    job = budget.start_job("n2")
    budget.has(n1=1000, n2=200)

    pair.database.start()
    budget.settles(n1=800, n2=800)
    assert report(cluster, job)["state"] == "running"
    assert sorted(map(pair.health, pair.servers)) == [LEADS, STANDS_BY]


def ask_to_stop(server):
    server.process.send_signal(signal.SIGTERM)
    wait_until(lambda: "gpupowerd: stopping" in server.log.read_text(), "the signal to arrive")


def open_if_read(pipe):
    with suppress(OSError):
        return os.fdopen(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK), "w")


def test_a_standby_that_is_stopped_as_it_takes_over_stops(budget):
    pair = Pair(budget.cluster)
    leader, standby = pair.servers
    # It reads its config again between winning the lead and leading, and a pipe holds it there.
    config = budget.cluster.etc / "gpupower/standby.toml"
    kept = config.rename(config.with_suffix(".kept"))
    os.mkfifo(config)
    leader.stop()
    with wait_until(lambda: open_if_read(config), "the standby to take over") as pipe:
        kept.rename(config)
        ask_to_stop(standby)
        pipe.write(config.read_text())
    assert standby.process.wait(TIMEOUT_S) == 0


def test_a_leader_that_loses_its_database_while_it_stops_does_not_stay_as_a_standby(budget):
    cluster = budget.cluster
    pair = Pair(cluster)
    leader, standby = pair.servers
    standby.stop()
    cluster.spawn(*mariadb.client(cluster, "LOCK TABLES gpupower.lease WRITE; DO sleep(600)"))
    processes = mariadb.client(cluster, "SELECT state FROM information_schema.processlist")
    wait_until(lambda: "User sleep" in cluster.run(*processes).stdout, "the lock")
    wait_until(lambda: "Waiting for table" in cluster.run(*processes).stdout, "the leader to hang")
    ask_to_stop(leader)
    pair.database.kill()
    assert leader.process.wait(TIMEOUT_S) == 0


def test_a_password_that_others_can_read_or_a_wrong_one_stops_the_server(budget):
    cluster = budget.cluster
    pair = Pair(cluster)
    standby = pair.other(pair.leader())
    standby.stop()
    password = pair.password_file.read_text()
    start = ("gpupowerd", "--config", "/etc/gpupower/standby.toml")
    pair.password_file.chmod(0o644)
    assert "chmod 600" in cluster.run(*start, check=False).stderr
    pair.password_file.chmod(0o600)
    pair.password_file.write_text("mistyped")
    assert "Access denied" in cluster.run(*start, check=False).stderr
    assert not any(password in log or "mistyped" in log for log in cluster.logs().values())


def test_a_backup_of_mariadb_moves_a_site_back_to_sqlite(budget):
    cluster = budget.cluster
    pair = Pair(cluster)
    wait_healthy(budget)
    job = srun(cluster, "--gpus=1", "--gpu-power-profile=max-q").job
    budget.do("domain set rack --limit 1800W")
    shown = report(cluster, job)
    budget.do("backup back.db")
    refused = cluster.run("gpupowerd", "--load-backup", "back.db", check=False)
    assert refused.returncode == 1, "a backup was loaded under a leader"
    for server in pair.servers:
        server.stop()

    path = cluster.etc / "gpupower/gpupower.toml"
    config = tomllib.loads(path.read_text())
    del config["server"]["database"], config["server"]["database_password_file"]
    path.write_text(tomli_w.dumps(config))
    cluster.run("gpupowerd", "--load-backup", "back.db")
    cluster.server.start()
    wait_healthy(budget)
    assert report(cluster, job) == shown
    assert len(budget.status()["cuts"]) == 1

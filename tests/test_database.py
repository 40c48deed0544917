"""Lost, restored and failing databases, and a restart within a change."""

import shutil
import signal
import sqlite3
import threading
from contextlib import closing

import pytest

from rig import uniform_nodes, wait_until
from rig.budget import Budget, budget_setup
from rig.jobs import report


@pytest.fixture
def budget(start_cluster):
    return Budget(start_cluster(**budget_setup()))


def connect(cluster):
    return closing(sqlite3.connect(cluster.state / "gpupowerd.db", isolation_level=None))


def test_a_lost_database_stops_the_server_and_lifts_no_cut(budget):
    cluster, server = budget.cluster, budget.cluster.server
    database = cluster.state / "gpupowerd.db"
    budget.start_job("n1")
    budget.do("domain set rack --limit 1800W")
    budget.has(n1=600)

    database.unlink()
    assert server.process.wait(30) == 1
    with pytest.raises(RuntimeError, match=r"is missing or empty.*--start-afresh"):
        server.start()
    shutil.copy(cluster.state / "gpupowerd-rescued.db", database)
    server.start()
    assert len(budget.status()["cuts"]) == 1

    wait_until((cluster.state / "charts-1.db").exists, "the charts' first sample")
    assert server.stop() == 0
    assert not [*cluster.state.glob("*-wal"), *cluster.state.glob("*-shm")]

    # Only the nodes can tell that this is no first start.
    for file in cluster.state.glob("gpupowerd*"):
        file.unlink()
    server.start(wait=False)
    assert server.process.wait(30) == 1
    assert "has its settings from an earlier one" in server.log.read_text()
    budget.has(n1=600)

    cluster.run("gpupowerd", "--start-afresh")
    server.start()
    budget.settles(n1=1000)


def test_a_strict_change_is_undone_across_a_crash_and_its_caller_is_told(start_cluster):
    setup = budget_setup()
    setup["gpupower_toml"] += '[log]\nlevel = "debug"\n'
    budget = Budget(cluster := start_cluster(**setup))
    budget.group("lab", "n1,n2", "--policy-bundle MaxQ")
    budget.do("rg remove --resource-group lab --entities n2:1")
    cluster.freeze_agent("n2")
    answers = []
    activate = "rg activate --resource-group lab --strict-policy"
    caller = threading.Thread(target=lambda: answers.append(budget.attempt(activate)))
    logged = len(cluster.server.log.read_text())
    caller.start()
    # The change shows a moment before the caller has the reply that names it.
    wait_until(lambda: "/v1/groups/change" in cluster.server.log.read_text()[logged:], "the reply")
    assert budget.groups()["lab"]["activation_status"] == "activating"
    cluster.server.restart()
    caller.join()
    cluster.agents["n2"].process.send_signal(signal.SIGCONT)
    assert (answers[0].returncode, "was undone" in answers[0].stdout) == (1, True), answers
    assert budget.groups()["lab"]["activation_status"] == "inactive"


def test_a_restore_fetches_a_job_s_true_figures_or_marks_them_partial(budget):
    cluster = budget.cluster
    kept, lost = budget.start_job("n1"), budget.start_job("n2")
    budget.do("backup copy.db")
    true = {}
    for job in (kept, lost):
        cluster.end_job(job)
        true[job] = report(cluster, job)
    cluster.server.stop()
    (cluster.state / f"n2/jobs/{lost}.json").unlink()
    shutil.copy(cluster.work / "copy.db", cluster.state / "gpupowerd.db")
    cluster.server.start()

    wait_until(lambda: budget.do(f"job {kept}")["ended_ms"] == true[kept]["ended_ms"], "its end")
    shown = budget.do(f"job {kept}")
    assert (shown["partial"], shown["energy_j"]) == (False, true[kept]["energy_j"])
    ended_ms = wait_until(lambda: budget.do(f"job {lost}")["ended_ms"], "the other's end")
    assert ended_ms <= true[lost]["ended_ms"]
    assert budget.do(f"job {lost}")["partial"]


def test_a_change_that_cannot_be_stored_is_not_made_and_long_lists_are_whole(start_cluster):
    cluster = start_cluster(nodes=uniform_nodes(1))
    pause = ["gpupower", "mode", "pause"]
    cluster.end_job(cluster.start_job("--gres=gpu:1"))
    with connect(cluster) as database:
        database.execute(
            "CREATE TRIGGER full BEFORE INSERT ON ledger BEGIN SELECT raise(FAIL, 'no room'); END"
        )
        for _ in range(3):
            assert "was not made" in cluster.run(*pause, check=False).stderr
        status = cluster.run("gpupower", "status", check=False)
        assert (status.returncode, "no room" in status.stdout) == (1, True)
        assert "mode enforce" in status.stdout
        log = cluster.server.log.read_text()
        assert (log.count("no room"), log.count("failed request")) == (1, 1)
        database.execute("DROP TRIGGER full")
        cluster.gpupower("mode", "enforce")
        assert cluster.gpupower("status")["healthy"]

        # More than a page of each, and runs that started together lie across the page's edge.
        ids = "WITH RECURSIVE ids (n) AS (SELECT 100 UNION ALL SELECT n + 1 FROM ids LIMIT 5100)"
        database.execute(f"{ids} INSERT INTO events SELECT n, n, 'filler', n FROM ids")
        database.execute(
            f"""{ids} INSERT INTO runs SELECT n, n, NULL, label, n / 7, n, 0, 1,
            json_set(json, '$.id', n, '$.job.id', n, '$.started', n / 7) FROM ids, runs"""
        )
    filled = list(range(100, 5200))
    for command in ("jobs", "events"):
        assert cluster.gpupower(command)["has_more"]
        assert "older" in cluster.run("gpupower", command).stdout
    jobs = cluster.gpupower("jobs", "--limit", "1000000")
    assert ([it["job_id"] for it in jobs["jobs"]], jobs["has_more"]) == ([1, *filled[::-1]], False)
    events = cluster.gpupower("events", "--limit", "1000000")["events"]
    assert [int(it["what"]) for it in events if it["who"] == "filler"] == filled

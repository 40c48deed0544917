"""Cuts come on time, and no accident lifts a limit: another cut, a clock step or a slip."""

import json
import re
import signal
from datetime import UTC, datetime

from rig import uniform_nodes, wait_until
from rig.budget import Budget, budget_setup, one_rack
from rig.clock import ShiftedClock


def events(budget):
    return [event["what"] for event in budget.do("events")["events"]]


def limit(budget):
    return budget.status()["domains"][0]["limit_w"]


def test_cuts_stack_and_outlast_steps_of_the_clock(start_cluster):
    budget = Budget(start_cluster(**budget_setup()))
    cluster = budget.cluster
    clock = ShiftedClock(cluster)
    clock.give_to_server()
    budget.start_job("n1")
    standing = budget.do("domain set rack --limit 2200W")["cut_id"]
    hour = budget.do("domain set rack --limit 2000W --for 1h")["cut_id"]
    assert f"--cut {hour}" in budget.do("domain set rack --limit 3kW")["status"]["diag_msg"]
    budget.has(n1=700)

    for steps, seconds in enumerate((7200, 0, -7200), start=1):
        clock.shift(seconds)
        wait_until(lambda n=steps: sum("clock" in it for it in events(budget)) == n, "the step")
        assert (limit(budget), budget.status()["silent"]) == (2000, [])
    cluster.server.kill()
    clock.shift(7200)
    cluster.server.start()
    assert limit(budget) == 2000

    # The command's own clock is two hours behind the server's.
    budget.do("domain set rack --limit 1800W --for 2s")
    wait_until(lambda: limit(budget) == 2000, "the short cut to end")
    assert [cut["id"] for cut in budget.do("domain list")["cuts"]][:2] == [hour, standing]
    budget.do(f"domain reset rack --cut {hour}")
    budget.settles(n1=800)
    assert max(watts for watts, _ in budget.timeline(1)[-3:]) == 800


def test_a_recurring_cut_is_met_by_its_start_and_keeps_its_local_time(start_cluster):
    budget = Budget(start_cluster(**budget_setup(server='lower_deadline = "2s"')))
    cluster = budget.cluster
    budget.start_job("n1")

    def cut(zone, options):
        command = ["gpupower", "domain", "set", "rack", "--limit=2kW", *options.split()]
        return cluster.run(*command, env={"TZ": zone}).stdout

    # Each date is the Saturday before the clocks change.
    cut("Europe/Berlin", "--at 2091-03-24T16:00 --for 4h --every MON-fri")
    cut("CET-1CEST,M3.5.0,M10.5.0/3", "--at 2091-10-27T16:00 --for 4h --every mon,wed")
    assert "WOULD LOSE IF STILL RUNNING" in cut("Asia/Kathmandu", "--at +8s --for 1h --every day")
    cluster.server.restart()
    soon, *later = budget.do("domain list")["cuts"]
    assert [datetime.fromtimestamp(it["from_ms"] / 1000, UTC).isoformat() for it in later] == [
        "2091-03-26T14:00:00+00:00",
        "2091-10-29T15:00:00+00:00",
    ]
    wait_until(lambda: limit(budget) == 2000, "the cut to start")
    budget.has(n1=700)
    assert cluster.gpus.writes()[-1].time_us < soon["from_ms"] * 1000
    assert re.search("in force +every day at", budget.attempt("domain list").stdout.splitlines()[1])

    budget.do(f"domain reset rack --cut {soon['id']}")
    budget.has(n1=1000)
    assert len(budget.do("domain list")["cuts"]) == 2
    for bad in ("--every mon --at 16:00", "--every mon --for 1h", "--every mo --at 04:00 --for 1h"):
        assert budget.attempt(f"domain set rack --limit 2kW {bad}").returncode == 2


def test_a_slip_in_the_config_or_the_topology_ends_no_cut(start_cluster):
    budget = Budget(start_cluster(**budget_setup()))
    cluster = budget.cluster
    budget.do("domain set rack --limit 2600W")
    file, config = (cluster.etc / f"gpupower/{name}.toml" for name in ("topology", "gpupower"))

    file.write_text(budget.topology.replace('"rack"', '"cabinet"'))
    assert "would end cut 1" in budget.refused("topology reload")
    file.write_text(one_rack(3400, "N[1-2]"))
    assert "leaves out n[1-2]" in budget.refused("topology reload")
    cluster.server.restart()
    assert "leaves out n[1-2]" in budget.refused("status")
    assert "take server.topology out" in budget.refused("topology remove")

    config.write_text(config.read_text().replace("topology =", "#topology ="))
    cluster.server.restart(signal.SIGTERM)
    for command in ("status", "doctor", "topology reload"):
        assert "gpupower topology remove" in budget.refused(command)
    budget.start_job("n1")
    budget.start_job("n2")
    budget.settles(n1=600, n2=600)

    assert len(budget.do("topology remove")["cuts"]) == 1
    wait_until(lambda: budget.limits("n1") == [1000, 1000], "the budget to end")
    assert budget.status()["healthy"]


def test_a_wrong_first_topology_is_named_by_validate_status_and_doctor(start_cluster):
    topology = one_rack(3400, "n1,ALL").replace('base_load = "100W"', "")
    cluster = start_cluster(nodes=uniform_nodes(2, gpus=1), topology=topology)

    def answer(*command):
        return json.loads(cluster.run("gpupower", *command, "--json", check=False).stdout)

    wait_until(lambda: answer("status")["faults"], "the server to learn Slurm's nodes")
    status = answer("status")
    for found in (
        answer("topology", "validate")["concerns"],
        status["faults"] + status["warnings"],
        [it for it in answer("doctor")["findings"] if it["kind"] == "topology"],
    ):
        assert [it["nodes"] for it in found] == ["n2", "ALL", "ALL,n1"]

    (cluster.etc / "gpupower/topology.toml").write_text(one_rack(3400))
    assert cluster.gpupower("topology", "reload")["concerns"] == []
    assert answer("status")["nodes"] == 2

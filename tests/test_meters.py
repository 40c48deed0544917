"""Meters on domains: a command, and real Prometheus. The GPUs and the PDU are simulated."""

import json
import re

import pytest

from rig import wait_until
from rig.budget import Budget, budget_setup, one_rack
from rig.meters import Meter, with_meter
from rig.prometheus import PROMETHEUS, start_pdu, start_prometheus


def meter_of(budget):
    return min(budget.status()["meters"], key=lambda it: it["domain"], default={})


def draw(cluster, watts):
    """Every GPU draws this, as far as its limit allows."""
    for node in cluster.nodes:
        for gpu in cluster.gpus.on(node):
            cluster.gpus.set(node, gpu.index, demand_w=watts)


def is_near(watts, expected):
    """The meter and the agent read at different moments, so their figures differ a little."""
    return watts is not None and abs(watts - expected) <= 13


def wait_fault(budget, words):
    wait_until(lambda: words in (meter_of(budget).get("fault") or ""), f"the fault '{words}'")


def test_unknown_load_comes_off_the_gpus_and_goes_back_slowly(start_cluster):
    setup = budget_setup(one_rack(2600), interval="500ms")
    budget = Budget(cluster := start_cluster(**with_meter(setup, "rack", 400)))
    meter = Meter(cluster, "rack")

    def is_lowered():
        return all(is_near(limit, 700) for limit in budget.limits("n1"))

    def shown_base_load(command):
        return int(re.search(r"a base load of (\d+) W a node", budget.attempt(command).stdout)[1])

    with meter.following(200):
        job = budget.start_job("n1")
        for gpu in (0, 1):
            cluster.gpus.set("n1", gpu, demand_w=1000)
        budget.settles(n1=1000)
        wait_until(lambda: is_near(meter_of(budget)["implied_base_load_w"], 100), "the base load")
        # A reading is held against the last few rounds' draw, which was higher before the job.
        rounds = set()
        wait_until(lambda: rounds.add(meter_of(budget)["read_ms"]) or len(rounds) > 8, "8 rounds")
        meter.other_w = 800
        wait_until(is_lowered, "the GPUs to make room")
        budget.check_raises()
        # The meter shows the lower draw first, and the agent's mean follows.
        wait_until(lambda: meter_of(budget)["reading_w"] <= 2600, "the lower reading")
        shown = wait_until(
            lambda: is_near((it := meter_of(budget))["reading_w"] - it["model_w"], 600) and it, "it"
        )
        assert is_near(shown["unknown_load_w"], 600)
        for command in ("status", "topology show"):
            wait_until(lambda it=command: is_near(shown_base_load(it), 400), "the new base load")
        metrics = cluster.http("/metrics")[1].decode()
        (metric,) = re.findall(r'gpupower_meter_unknown_load_watts{domain="rack"} (\d+)', metrics)
        assert is_near(int(metric), 600)
    assert "over the limit of 2600 W" in budget.attempt("events").stdout

    cluster.server.restart()
    for reading, words in [("-1", "no load"), ("2.4", "far less"), ("secret", "not one number")]:
        meter.set(reading)
        wait_fault(budget, words)
        assert "secret" not in budget.refused("status") + budget.refused("doctor")
        assert is_lowered()
        budget.check_raises()

    with meter.following(200):
        wait_until(lambda: budget.limits("n1") == [1000, 1000], "the watts to come back")
    limits = [limit for limit, _ in budget.timeline(job)]
    lowest = min(limits[1:])
    back = limits[limits.index(lowest) :]
    assert is_near(lowest, 700)
    assert back == sorted(back)
    assert len(back) > 10


def test_a_meter_gives_a_new_budget_its_base_load(start_cluster):
    setup = with_meter(with_meter(budget_setup() | {"topology": None}, "cluster"), "typo", 900)
    cluster = start_cluster(**setup)
    budget = Budget(cluster, idle_w=1000, topology=one_rack(3000), is_healthy=False)
    draw(cluster, 200)
    assert "cannot be used" in budget.refused("budget set 3kW")
    with Meter(cluster, "cluster").following(500):
        wait_until(lambda: meter_of(budget)["implied_base_load_w"] == 250, "a reading")
        assert budget.do("budget set 3kW")["budget"]["base_load_w"] == 250
    assert "typo: the meter cannot be used: there is no such domain" in budget.refused("status")
    budget.do("budget unset")


@pytest.mark.on_host
def test_a_pdu_is_read_through_prometheus_and_its_snmp_exporter(start_cluster):
    setup = budget_setup(one_rack(2600))
    section = f'[meters.rack]\nprometheus = "http://{PROMETHEUS}/"\nquery = "pdu_power * 10"\n'
    setup["gpupower_toml"] += section
    budget = Budget(cluster := start_cluster(**setup), is_healthy=False)
    budget.start_job("n1")
    draw(cluster, 200)
    wait_fault(budget, "does not answer")
    pdu = start_pdu(cluster, [700, 500])
    start_prometheus(cluster)
    wait_fault(budget, "gives 2 series")

    config = cluster.etc / "gpupower/gpupower.toml"
    config.write_text(config.read_text().replace("pdu_power", "sum(pdu_power"))
    assert budget.do("config reload")["applied"] == ["meters"]
    wait_fault(budget, "refuses the query")
    config.write_text(config.read_text().replace("sum(pdu_power", "sum(pdu_power)"))
    budget.do("config reload")
    budget.settles(n1=900)
    shown = meter_of(budget)
    assert (shown["reading_w"], shown["model_w"], shown["unknown_load_w"]) == (1200, 1000, 200)

    pdu.stop()
    wait_fault(budget, "finds no series")
    budget.has(n1=900)
    findings = json.loads(budget.attempt("doctor --json").stdout)["findings"]
    assert any("finds no series" in finding["message"] for finding in findings)

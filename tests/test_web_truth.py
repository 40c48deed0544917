"""The web page does not mislead: forms, results, figures and stale data, in Chromium."""

import json
import re
import signal
import sqlite3
import time
from contextlib import closing

import pytest
from playwright.sync_api import expect

from rig import Cluster, Gpu, Node, Setup, wait_until
from rig.browser import AFAR, Tab, chromium, confirm, login_link, press, region, rows
from rig.budget import Budget, budget_setup
from rig.meters import Meter, with_meter

pytestmark = pytest.mark.xdist_group("web-truth")

NODES = [Node("n1", [Gpu()] * 2), Node("n2", [Gpu()] * 2), Node("n3", [Gpu("H100")] * 2)]
# The row is the fullest by its share, and rack2 has the fewest watts left.
TOPOLOGY = """
[[domain]]
name = "row"
limit = "9000W"
base_load = "3000W"
[[domain]]
name = "rack1"
limit = "5000W"
parents = ["row"]
[[domain]]
name = "rack2"
limit = "2000W"
parents = ["row"]
[[nodes]]
names = "n[1-2]"
parents = ["rack1"]
base_load = "100W"
[[nodes]]
names = "n3"
parents = ["rack2"]
base_load = "100W"
"""
NONE = "\N{EN DASH}"
SET = "Set profiles and cap…"


@pytest.fixture(scope="module")
def running_site():
    setup = budget_setup(TOPOLOGY, server='silent_after = "4s"', nodes=NODES)
    setup["gpupower_toml"] += '[energy]\nprice_per_kwh = 1000\ncurrency = "EUR"\n'
    setup["slurm_conf"] += "\nAuthInfo=cred_expire=5"
    with Cluster(Setup(**with_meter(setup, "rack2", 300))) as cluster:
        for index in range(2):
            cluster.gpus.set("n3", index, demand_w=150)
        with chromium(cluster) as browser:
            yield Budget(cluster, is_healthy=False), browser
        cluster.check_clean()


@pytest.fixture
def budget(running_site):
    budget, _ = running_site
    yield budget
    budget.cluster.run("scancel", "--user=alice")
    budget.cluster.wait_idle()


@pytest.fixture
def tab(running_site):
    budget, browser = running_site
    tab = Tab(browser, login_link(budget.cluster))
    expect(tab.page.get_by_role("banner")).to_contain_text("root")
    yield tab
    tab.page.context.close()
    assert not tab.errors


def click(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def alert(page):
    return page.get_by_role("dialog").get_by_role("alert")


def settings(budget, node):
    return {(gpu.limit_w, ",".join(gpu.enforced_profiles)) for gpu in budget.cluster.gpus.on(node)}


def test_a_form_shows_the_setting_and_changes_only_what_was_edited(budget, tab):
    job = budget.start_job("n1", "--gpu-power-profile=max-q,llm-training")
    page = tab.go(f"jobs/{job}")
    dialog, cap = page.get_by_role("dialog"), page.get_by_label("Cap", exact=True)
    click(page, SET)
    expect(dialog.get_by_role("checkbox", checked=True)).to_have_count(2)
    for bad in ("abc", "0", "150%", "1,000"):
        cap.fill(bad)
        press(page, "Review")
        expect(alert(page)).to_contain_text(bad)
        expect(alert(page)).not_to_contain_text(re.compile("column|understand"))
    cap.fill("600")
    press(page, "Review")
    expect(dialog).to_contain_text(f"Job {job} will lose 500 W on 2 GPUs")
    confirm(page, "Change the setting", "Done")
    assert settings(budget, "n1") == {(600, "MAX_Q,LLM_TRAINING")}
    expect(region(page, "Settings")).to_contain_text(re.compile("Setting in force.*600"))

    click(page, SET)
    expect(cap).to_have_value("600W")
    dialog.get_by_role("checkbox", name="MAX_Q").uncheck()
    press(page, "Review")
    expect(dialog).to_contain_text("It will have LLM_TRAINING, with a cap of 600W")
    budget.do(f"set --job {job} --cap 500")
    press(page, "Change the setting")
    expect(alert(page)).to_contain_text("has just changed the setting")
    assert settings(budget, "n1") == {(500, "MAX_Q,LLM_TRAINING")}
    press(page, "Back", "Review")
    confirm(page, "Change the setting", "Done")
    assert settings(budget, "n1") == {(500, "LLM_TRAINING")}
    expect(rows(page, "Limits over time")).to_contain_text(["500 W", "600 W", "850 W"])


def test_a_job_s_form_shows_the_profiles_that_it_has_from_its_node(budget, tab):
    budget.do("set -n n2 --profile max-q,llm-training")
    job = budget.start_job("n2")
    page = tab.go(f"jobs/{job}")
    dialog = page.get_by_role("dialog")
    click(page, SET)
    expect(dialog.get_by_role("checkbox", checked=True)).to_have_count(2)
    dialog.get_by_role("checkbox", name="LLM_TRAINING").uncheck()
    press(page, "Review")
    expect(dialog).to_contain_text("has MAX_Q, LLM_TRAINING, with no cap. It will have MAX_Q,")
    confirm(page, "Change the setting", "Done")
    assert settings(budget, "n2") == {(850, "MAX_Q")}
    budget.do("unset -n n2")


@pytest.mark.parametrize(
    ("node", "profiles", "cap", "warning"),
    [
        ("n3", ["MAX_Q"], "80", "takes limits from 200 W to 700 W"),
        ("n2", ["LLM_INFERENCE", "LLM_TRAINING"], "", "conflicts with"),
    ],
)
def test_what_the_gpus_do_not_take_is_foretold_and_is_not_green(
    budget, tab, node, profiles, cap, warning
):
    page = tab.go(f"gpus?gpu={node}:0")
    page.get_by_role("complementary").get_by_role("button", name=SET).click()
    for name in profiles:
        page.get_by_role("checkbox", name=name, exact=True).check()
    page.get_by_label("Cap", exact=True).fill(cap)
    press(page, "Review")
    expect(page.get_by_role("dialog")).to_contain_text(warning)
    confirm(page, "Change the setting", "Not fully in effect")
    page.get_by_role("searchbox").fill(profiles[-1])
    expect(rows(page, "GPUs").get_by_role("button")).to_have_text([f"{node}:0", f"{node}:1"])
    budget.do(f"unset -n {node}")


def test_a_change_in_observe_mode_is_not_green(budget, tab):
    job = budget.start_job("n1")
    budget.do("mode observe")
    page = tab.go(f"jobs/{job}")
    click(page, SET)
    page.get_by_label("Cap", exact=True).fill("300")
    press(page, "Review", "Change the setting")
    expect(alert(page)).to_contain_text("Not fully in effect")
    expect(page.get_by_role("dialog")).to_contain_text("gpupower mode enforce")
    budget.do("mode enforce")


def test_a_hung_server_is_not_shown_as_healthy(running_site, budget, tab):
    jobs = Tab(running_site[1], login_link(budget.cluster))
    expect(jobs.page.get_by_role("banner")).to_contain_text("root")
    expect(jobs.go("jobs").get_by_role("searchbox")).to_be_visible()
    page, server = tab.go(""), budget.cluster.server.process
    heading = page.locator(".heading")
    expect(heading).to_contain_text(re.compile("Healthy|Needs attention"))
    server.send_signal(signal.SIGSTOP)
    try:
        expect(page.get_by_role("alert").first).to_contain_text("may be out of date")
        expect(heading).to_contain_text("Not known")
        expect(jobs.page.get_by_role("alert").first).to_contain_text("does not answer")
        jobs.page.context.close()
        click(page, "Log out")
        expect(page.get_by_role("heading", level=1)).to_have_text("Log in with a link")
    finally:
        server.send_signal(signal.SIGCONT)
    budget.wait_status(lambda status: not status["silent"], "the agents")


def test_a_dead_agent_s_figures_are_not_shown_as_live(budget, tab):
    job = budget.start_job("n1")
    page = tab.go(f"jobs/{job}")
    expect(region(page, "Energy")).to_contain_text("Wh")
    budget.cluster.agents["n1"].kill()
    try:
        expect(page.locator(".heading")).to_contain_text("not reporting")
        expect(region(page, "Energy")).to_contain_text("≥")
        expect(page.get_by_role("figure")).to_contain_text(f"Draw {NONE}")
        tab.go("gpus?search=n1:0")
        expect(rows(page, "GPUs")).to_contain_text(re.compile(f"down.*{NONE}{NONE}1,000 W"))
        tab.go("")
        expect(region(page, "Power and utilization")).to_contain_text("No agent reports from n1")
        expect(page.get_by_label("Power of")).to_have_value("row")
    finally:
        budget.cluster.agents["n1"].start()
    budget.wait_status(lambda status: not status["silent"], "the agent")


def test_the_overview_s_figures_mean_what_their_labels_say(budget, tab):
    def samples():
        return closing(sqlite3.connect(budget.cluster.state / "charts-1.db"))

    now, minutes = int(time.time() * 1000), 60_000
    # Two days at 5 kW, with five minutes at 15 kW.
    with samples() as charts, charts:
        for age in range(5, 2 * 24 * 60, 5):
            row = (now - (age + 5) * minutes, now - age * minutes, 15000 if age == 1500 else 5000)
            charts.execute("INSERT INTO power VALUES ('row', ?, ?, 13000, 6000, ?, 1, 1)", row)
    page = tab.go("?span=604800")
    expect(region(page, "Least headroom")).to_contain_text("1,500 W in rack2")
    power = page.get_by_role("figure", name="Power")
    expect(power).to_contain_text(re.compile("Its peaks.*Allotted 4,500 WLimit 9,000 W"))
    # The axis reaches the peak, which the mean of its stretch would hide.
    expect(power).to_contain_text("15 kW")


def test_a_lost_reply_does_not_assign_twice(budget, tab):
    budget.do("rg create --resource-group lab --external-id 1")
    page = tab.go("gpus?gpu=n2:0")

    def lose_the_reply(route):
        headers = route.request.all_headers() | {"Host": page.url.split("/")[2]}
        assert (
            budget.cluster.http("/v1/gpus/assign", "POST", route.request.post_data_buffer, headers)[
                0
            ]
            == 200
        )
        route.abort()

    page.route("**/v1/gpus/assign", lose_the_reply)
    click(page, "Assign…")
    page.get_by_role("dialog").get_by_role("combobox").select_option("lab")
    press(page, "Review", "Assign")
    expect(alert(page)).to_contain_text("may have been made")
    expect(page.get_by_role("dialog").get_by_role("button")).to_have_text(["Close"])
    assert [gpu["group"] for gpu in budget.do("gpus -n n2")["gpus"]] == ["lab", None]
    budget.do("rg delete --resource-group lab")


def test_every_run_of_a_requeued_job_opens(budget, tab):
    cluster = budget.cluster
    job = budget.start_job("n2", "--requeue")
    cluster.run("scontrol", "requeue", str(job))
    cluster.wait_state(job, "PENDING")
    cluster.run("scontrol", "update", f"JobId={job}", "StartTime=now", "ReqNodeList=n1")
    cluster.wait_state(job, "RUNNING")
    for state, node in (("ended", "n2"), ("running", "n1")):
        page = tab.go(f"jobs?search={job}")
        expect(rows(page, "Jobs").filter(has_text="restart 1")).to_have_count(1)
        rows(page, "Jobs").filter(has_text=state).get_by_role("link").click()
        expect(rows(page, "The job's GPUs").first).to_contain_text(f"{node}:")
    tab.go("jobs/abc")
    expect(page.get_by_role("alert")).to_contain_text("abc")
    expect(page.get_by_role("alert")).not_to_contain_text("column")


def test_a_login_over_a_network_without_tls_only_looks(running_site, budget):
    alice = Tab(
        running_site[1], login_link(budget.cluster, "alice", "--url", f"http://{AFAR}:6840")
    )
    expect(alice.page.get_by_role("main")).to_contain_text("look but not change")
    alice.page.context.close()
    link = login_link(budget.cluster, "root", "--url", f"http://{AFAR}:6840")
    page = Tab(running_site[1], link).page
    expect(page.get_by_role("main")).to_contain_text(re.compile("look but not change.*ssh -L"))
    expect(region(page, "Least headroom")).to_contain_text("rack2")
    expect(page.get_by_role("switch", name="Steering")).to_be_disabled()
    (cookie,) = page.context.cookies()
    # Whoever has read the session off the network gains nothing by using it on the server itself.
    headers = {
        "Host": f"{AFAR}:6840",
        "Cookie": f"{cookie['name']}={cookie['value']}",
        "gpupower-session": page.evaluate("localStorage['gpupower-session']"),
    }
    page.context.close()
    assert budget.cluster.http("/v1/status", "POST", b"{}", headers)[0] == 200
    for path, body in [("steering", {"on": False}), ("jobs/set", {"job": "1", "change": None})]:
        status, why = budget.cluster.http(f"/v1/{path}", "POST", json.dumps(body).encode(), headers)
        assert (status, b"TLS" in why) == (403, True)


def test_cuts_are_made_seen_and_dropped(budget, tab):
    job = budget.start_job("n1")
    page = tab.go("")
    dialog, card = page.get_by_role("dialog"), region(page, "Cuts")
    click(page, "Make a cut…")
    dialog.get_by_role("combobox").select_option("rack1")
    dialog.get_by_label("Limit").fill("2kW")
    dialog.get_by_label("Hours").fill("2")
    press(page, "Review")
    expect(dialog).to_contain_text(f"Job {job} will lose 600 W on 2 GPUs")
    confirm(page, "Cut the limit", "Done")
    budget.has(n1=700)

    click(page, "Make a cut…")
    dialog.get_by_role("combobox").select_option("rack1")
    dialog.get_by_label("Limit").fill("30")
    dialog.get_by_label("Hours").fill("1,000")
    press(page, "Review")
    expect(alert(page)).to_contain_text("'1,000' is not a length")
    dialog.get_by_label("Hours").fill("")
    press(page, "Review")
    expect(dialog).to_contain_text(re.compile("cannot be met.*It would be applied"))
    confirm(page, "Cut the limit", "It is applied as far as it can be")
    budget.has(n1=200)
    newest = max(cut["id"] for cut in budget.do("domain list")["cuts"])
    budget.do(f"domain reset rack1 --cut {newest}")

    page.set_viewport_size({"width": 375, "height": 800})
    expect(region(page, "Topology")).to_contain_text("cut from")
    headroom = page.get_by_role("columnheader", name="Headroom")
    headroom.evaluate("cell => scrollTo(0, scrollY + cell.getBoundingClientRect().top - 100)")
    expect(headroom).to_be_in_viewport(ratio=1)

    click(page, "Make a cut…")
    dialog.get_by_role("combobox").select_option("row")
    dialog.get_by_label("Limit").fill("70%")
    dialog.get_by_label("Start").fill(
        time.strftime("%Y-%m-%dT16:00", time.localtime(time.time() + 2 * 86400))
    )
    dialog.get_by_label("Hours").fill("4")
    dialog.get_by_role("checkbox", name="mon").check()
    press(page, "Review")
    confirm(page, "Cut the limit", "Done")
    expect(card.get_by_role("listitem")).to_contain_text(
        ["in force rack1 to 2,000 W", "Every mon at 16:00"]
    )
    for cut in budget.do("domain list")["cuts"]:
        click(page, f"Drop cut {cut['id']}")
        confirm(page, "Drop the cut", "Done")
    expect(card).to_contain_text("None is in force or scheduled")
    budget.settles(n1=1000)


def test_maintenance_and_meters_are_shown(budget, tab):
    page = tab.go("gpus?search=n2:")
    page.get_by_role("checkbox", name="Select node n2").first.check()
    click(page, "Maintenance…")
    press(page, "Review")
    confirm(page, "Start maintenance", "Done")
    budget.has(n2=1000)
    page.get_by_role("checkbox", name="Select node n2").first.check()
    click(page, "Maintenance…")
    press(page, "Review")
    expect(page.get_by_role("dialog")).to_contain_text("replaces the maintenance of n2 for root")
    press(page, "Cancel")
    tab.go("")
    expect(region(page, "Maintenance")).to_contain_text("For root, until it is ended")
    click(page, "End…")
    budget.do("maintenance start -n n2 --for 8h")
    press(page, "End maintenance")
    expect(alert(page)).to_contain_text("has just changed this maintenance")
    press(page, "Close")
    expect(region(page, "Maintenance")).not_to_contain_text("until it is ended")
    click(page, "End…")
    confirm(page, "End maintenance", "Done")
    budget.settles(n2=200)

    meter = Meter(budget.cluster, "rack2")
    meter.set(390)
    expect(rows(page, "Meters")).to_contain_text("rack2390 W400 W")
    meter.set("no route to the PDU")
    expect(rows(page, "Meters")).to_contain_text("No reading")
    meter.set(300)


def test_the_reports_page_agrees_with_the_command(budget, tab):
    cluster = budget.cluster
    job = budget.start_job("n1", "--account=physics")
    wait_until(lambda: (budget.do(f"job {job}")["energy_j"] or 0) > 3600, "a watt-hour")
    cluster.end_job(job)
    (row,) = [it for it in budget.do("report")["rows"] if it["name"] == "physics"]
    page = tab.go("reports")
    physics = rows(page, "Usage").filter(has_text="physics")
    expect(physics).to_contain_text("EUR")
    shown = re.search(r"([\d.]+) EUR", physics.inner_text())[1]
    assert float(shown) == pytest.approx(row["cost"], abs=0.06)
    expect(region(page, "Wasted GPU-hours")).to_contain_text("that jobs held")
    page.set_viewport_size({"width": 360, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.get_by_label("Group by").select_option("User")
    expect(rows(page, "Usage")).to_contain_text(["alice"])

"""The web page, in headless Chromium. One cluster and one browser serve all of these tests."""

import json
import re
import signal
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.request import urlopen

import pytest
from playwright.sync_api import expect

from rig import Cluster, Gpu, Node, Setup, wait_until
from rig.browser import Tab, chromium, confirm, login_link, press, region, rows
from rig.budget import budget_setup, one_rack
from rig.relay import relay

pytestmark = pytest.mark.xdist_group("web")

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
NODES = [Node("n1", [Gpu()] * 2), Node("n2", [Gpu()] * 2), Node("n3", [Gpu("H100")] * 2)]
TOPOLOGY = one_rack(9000, "n[1-3]")

# The lowest contrast of any text against what lies behind it, by WCAG's formula.
LOWEST_CONTRAST = """() => {
  const light = (colour) => {
    const [r, g, b] = colour.match(/[\\d.]+/g).map((it) => it / 255)
      .map((it) => (it <= 0.04045 ? it / 12.92 : ((it + 0.055) / 1.055) ** 2.4));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (element) => {
    const colour = getComputedStyle(element).backgroundColor;
    return colour === "rgba(0, 0, 0, 0)" ? behind(element.parentElement) : colour;
  };
  const hasText = (it) => [...it.childNodes].some((node) => node.data?.trim());
  return Math.min(...[...document.querySelectorAll("#app *")].filter(hasText).map((it) => {
    const ratio = light(getComputedStyle(it).color) / light(behind(it));
    return Math.max(ratio, 1 / ratio);
  }));
}"""


class Site:
    """alice's job runs on one GPU of n1, bob's has ended, and n3 is free."""

    def __init__(self, cluster, browser):
        self.cluster, self.browser = cluster, browser
        wait_until(lambda: len(cluster.gpupower("gpus")["gpus"]) == 6, "the agents to report")
        for index in range(2):
            cluster.gpus.set("n1", index, demand_w=400)
        options = ["--gres=gpu:1", "--gpu-power-profile=max-q,llm-training", "-J", MARKUP]
        self.running = cluster.start_job("-w", "n1", *options)
        self.ended = cluster.sbatch(
            "-w", "n2", "--gres=gpu:2", "-J", "Bobs-Secret-übung", user="bob"
        )
        cluster.wait_job(self.ended)
        cluster.gpupower("rg", "create", "--resource-group", "lab", "--external-id", "1")
        self.tabs = {}

    def tab(self, user="root"):
        if user not in self.tabs:
            self.tabs[user] = Tab(self.browser, login_link(self.cluster, user))
            expect(self.tabs[user].page.get_by_role("banner")).to_contain_text(user)
        return self.tabs[user]

    def open(self, address, user="root"):
        return self.tab(user).go(address)

    def steering(self):
        return self.cluster.gpupower("steering")["state"]


@pytest.fixture(scope="module")
def running_site():
    with Cluster(Setup(**budget_setup(TOPOLOGY, nodes=NODES))) as cluster:
        with chromium(cluster) as browser:
            yield Site(cluster, browser)
        cluster.check_clean()


@pytest.fixture
def site(running_site):
    yield running_site
    for tab in running_site.tabs.values():
        errors, tab.errors = tab.errors, []
        assert not errors
        assert {url.split("/")[2] for url in tab.requests} == {tab.page.url.split("/")[2]}


def credentials(tab):
    (cookie,) = tab.page.context.cookies()
    return {
        "Host": tab.page.url.split("/")[2],
        "Cookie": f"{cookie['name']}={cookie['value']}",
        "gpupower-session": tab.page.evaluate("localStorage['gpupower-session']"),
    }


def post(site, path, body, headers):
    return site.cluster.http(path, "POST", json.dumps(body).encode(), headers)


def test_a_link_logs_in_once_and_a_session_ends_by_logging_out(site):
    link = login_link(site.cluster, "bob")
    first = Tab(site.browser, link)
    expect(first.page.get_by_role("banner")).to_contain_text("bob")
    assert "login" not in first.page.url
    assert not any(link.partition("=")[2] in url.partition("#")[0] for url in first.requests)
    (cookie,) = first.page.context.cookies()
    assert (cookie["httpOnly"], cookie["sameSite"]) == (True, "Strict")
    headers = credentials(first)
    assert post(site, "/v1/status", {}, headers)[0] == 200
    first.page.goto(link)
    expect(first.page.get_by_role("heading", level=1)).to_have_text("Overview")

    first.page.get_by_role("button", name="Log out").click()
    expect(first.page.get_by_role("main")).to_contain_text("You have logged out")
    assert post(site, "/v1/status", {}, headers)[0] == 401
    first.page.goto(link)
    expect(first.page.get_by_role("main")).to_contain_text("This link has been used")
    first.page.context.close()

    bad = site.cluster.run("gpupower", "web", "--url", "ctl:6840", check=False)
    assert (bad.returncode, "http://localhost:6840" in bad.stderr) == (2, True)


def test_only_the_page_itself_can_use_a_session(site):
    headers = credentials(site.tab())
    off = ("/v1/steering", {"on": False})
    for half in ("Cookie", "gpupower-session"):
        assert post(site, *off, {k: v for k, v in headers.items() if k != half})[0] == 401
    for foreign in ({"Origin": "http://ctl:8000"}, {"Sec-Fetch-Site": "same-site"}):
        for path, body in (off, ("/web/logout", None), ("/web/login", "")):
            assert post(site, path, body, headers | foreign)[0] == 403
    assert post(site, "/v1/web/link", {}, headers)[0] == 403
    assert site.cluster.http("/v1/steering", "GET", None, headers)[0] == 405

    # Another port of the same host is the hardest case, since the browser sends the cookie.
    base = site.tab().page.url.partition("#")[0]
    form = f"""<iframe src="{base}"></iframe>
        <form method="post" enctype="text/plain" action="{base}v1/steering">
        <input name='{{"on":false,"pad":"' value='"}}'><button>Send</button></form>"""

    class OtherSite(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/html\r\n\r\n" + form.encode())

    with site.cluster.sandbox.network():
        server = HTTPServer(("127.0.0.1", 8000), OtherSite)
    with server, site.tab().page.context.new_page() as other:
        threading.Thread(target=server.handle_request, daemon=True).start()
        other.goto(base.replace(":6840", ":8000"))
        assert other.frames[1].url.startswith("chrome-error:")
        other.get_by_role("button").click()
        expect(other.locator("body")).to_contain_text("another site")
    assert site.steering() == "on"


def test_a_user_sees_the_cluster_and_only_their_own_jobs(site):
    page = site.open("", "alice")
    expect(page.get_by_role("switch", name="Steering")).to_be_disabled()
    site.open("gpus", "alice")
    expect(rows(page, "GPUs")).to_have_count(6)
    expect(page.get_by_role("checkbox")).to_have_count(0)
    site.open("jobs", "alice")
    expect(rows(page, "Jobs").get_by_role("link")).to_have_text([str(site.running)])
    page.get_by_role("searchbox").fill(str(site.ended))
    expect(page.get_by_role("main")).not_to_contain_text("Bobs-Secret")
    site.open(f"jobs/{site.ended}", "alice")
    expect(page.get_by_role("alert")).to_contain_text("belongs to another user")

    alice, bob = credentials(site.tab("alice")), credentials(site.tab("bob"))
    for path, body in [("steering", {"on": False}), ("web/gres", {"again": False})]:
        assert post(site, f"/v1/{path}", body, alice)[0] == 403
    search = {"text": "secret", "state": None, "offset": 0, "limit": 9}
    found = [json.loads(post(site, "/v1/web/jobs", search, it)[1])["jobs"] for it in (alice, bob)]
    assert [len(jobs) for jobs in found] == [0, 1]
    draw = ("/v1/web/job-draw", {"job_id": site.running, "since_ms": 0})
    wait_until(lambda: json.loads(post(site, *draw, alice)[1]), "a sample of the job")
    assert post(site, *draw, bob) == (200, b"[]")
    site.tabs.pop("bob").page.context.close()


def test_the_overview_shows_the_cluster_and_switches_steering(site):
    page = site.open("")
    expect(region(page, "GPUs")).to_contain_text("1 assigned, 5 unassigned")
    expect(region(page, "Assignments")).to_contain_text("1 whole GPU, 0 partitions")
    # 300 W of base load, five idle GPUs at 200 W, and one at MaxQ's 850 W that draws 400 W.
    # Of the idle ones, three B200 draw their least, 195 W, and two H100 97% of their limit.
    rack = rows(page, "Domains").get_by_role("cell")
    expect(rack).to_have_text(["rackn[1-3]", "", "1,673 W", "2,150 W", "9,000 W", "6,850 W"])
    power = page.get_by_role("figure", name="Power")
    expect(power).to_contain_text("Limit 9,000 W")
    expect(power.locator("path.line.draw")).to_have_attribute("d", re.compile(r"^M\d+ \d+V"))
    page.get_by_label("Time span").select_option("15 minutes")
    page.get_by_label("Power of").select_option("All GPUs")
    expect(power).to_contain_text(re.compile("Draw 1,373 W.*Sum of their limits 1,850 W"))
    use = page.get_by_role("figure", name="Utilization")
    busy = [gpu["utilization_pct"] for gpu in site.cluster.gpupower("gpus")["gpus"]]
    expect(use).to_contain_text(f"GPUs assigned 17%Utilization {int(sum(busy) / 6 + 0.5)}%")

    switch = page.get_by_role("switch", name="Steering")
    switch.click()
    expect(page.get_by_role("dialog")).to_contain_text("No job or group loses power")
    press(page, "Cancel")
    assert site.steering() == "on"
    for verb, state in (("Turn off", "off"), ("Turn on", "on")):
        switch.click()
        confirm(page, verb, f"turned steering {state}")
        assert site.steering() == state
        expect(switch).to_be_checked(checked=state == "on")
    assert site.cluster.gpupower("events")["events"][-1]["who"] == "root"


def test_faults_and_gres_findings_need_attention(site):
    attention = region(site.open(""), "Needs attention")
    gres_conf = site.cluster.etc / "slurm/gres.conf"
    sound = gres_conf.read_text()
    gres_conf.write_text(sound.replace("Name=gpu", "Name=gpu Cout=2", 1))
    site.cluster.run("gpupower", "domain", "set", "rack", "--limit", "1000W", check=False)
    try:
        checked = site.cluster.run("gpupower", "gres", "check", "--json", check=False)
        errors = [it for it in json.loads(checked.stdout)["findings"] if it["severity"] == "error"]
        assert errors
        attention.get_by_role("button", name="Check again").click()
        for text in (it[part].replace("`", "") for it in errors for part in ("message", "fix")):
            expect(attention).to_contain_text(text, ignore_case=True)
        expect(attention).to_contain_text("rack is 500 W over its limit of 1,000 W")
        expect(attention).to_contain_text(f"StarvedJob {site.running} has 200 W of 850 W")
    finally:
        gres_conf.write_text(sound)
        site.cluster.gpupower("domain", "reset", "rack")
    attention.get_by_role("button", name="Check again").click()
    expect(attention).not_to_contain_text(re.compile("gres error|Over limit|Starved"))


def test_the_grid_searches_and_sets_profiles_on_selected_nodes(site):
    page = site.open("gpus")
    names = rows(page, "GPUs").get_by_role("button")
    (held,) = [it for it in site.cluster.gpupower("gpus")["gpus"] if it["jobs"]]
    searches = {
        "h100": ["n3:0", "n3:1"],
        "n[2-3] b200": ["n2:0", "n2:1"],
        held["uuid"]: [f"n1:{held['index']}"],
        f"job {site.running}": [f"n1:{held['index']}"],
        MARKUP: [],
        "b200": ["n1:0", "n1:1", "n2:0", "n2:1"],
    }
    for search, found in searches.items():
        page.get_by_role("searchbox").fill(search)
        expect(names).to_have_text(found)

    page.get_by_role("button", name="Select all 2 matching nodes").click()
    page.get_by_role("button", name="Set profiles and cap…").click()
    page.get_by_role("checkbox", name="HPC").check()
    page.get_by_label("Cap", exact=True).fill("600W")
    press(page, "Review")
    expect(page.get_by_role("dialog")).to_contain_text(f"Job {site.running} will lose 250 W")
    assert site.cluster.gpus.on("n1")[held["index"]].limit_w == 850
    confirm(page, "Change the setting", "set n[1-2] to HPC")
    assert site.cluster.gpus.on("n1")[held["index"]].limit_w == 600
    page.get_by_label("State").select_option("Assigned")
    expect(rows(page, "GPUs")).to_contain_text(["600 W"])

    page.get_by_role("button", name="Set profiles and cap…").click()
    press(page, "Drop the setting…")
    confirm(page, "Drop the setting", "dropped the standing setting of n[1-2]")
    assert site.cluster.gpus.on("n1")[held["index"]].limit_w == 850
    page.get_by_role("button", name="Clear").click()


def test_the_keyboard_alone_assigns_and_unassigns(site):
    page = site.open("gpus")
    expect(rows(page, "GPUs")).to_have_count(6)

    def tab_to(control):
        expect(control).to_be_visible()
        for _ in range(20):
            if control.evaluate("it => it === document.activeElement"):
                return
            page.keyboard.press("Tab")
        pytest.fail(f"Tab does not reach {control}")

    def choose(name):
        tab_to(page.get_by_role("button", name=name, exact=True))
        page.keyboard.press("Enter")

    def group():
        return site.cluster.gpupower("gpus", "-n", "n2")["gpus"][1]["group"]

    page.keyboard.type("/n2")
    expect(rows(page, "GPUs")).to_have_count(2)
    tab_to(page.get_by_role("button", name="n2:0"))
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    pane = page.get_by_role("complementary", name="GPU n2:1")
    details = site.cluster.gpupower("gpus", "-n", "n2")["gpus"][1]
    for text in (details["uuid"], details["model"], "595.71.05", "PCI location0000"):
        expect(pane).to_contain_text(text)

    choose("Assign…")
    expect(page.get_by_role("dialog")).to_contain_text("lab (inactive)")
    page.keyboard.press("ArrowDown")
    choose("Review")
    expect(page.get_by_role("button", name="Cancel")).to_be_focused()
    choose("Assign")
    expect(page.get_by_role("alert")).to_contain_text("assigned GPU n2:1 to resource group lab")
    assert group() == "lab"
    expect(pane).to_contain_text("Group lab")
    page.keyboard.press("Escape")
    expect(pane).to_be_focused()
    choose("Unassign…")
    choose("Unassign")
    expect(page.get_by_role("alert")).to_contain_text("took GPU n2:1 back")
    assert group() is None
    page.keyboard.press("Escape")
    page.keyboard.press("Escape")
    expect(page.get_by_role("button", name="n2:1")).to_be_focused()


def test_partitioning_shows_its_plan_its_refusal_and_slurm_s_lines(site):
    page = site.open("gpus?gpu=n3:0")
    dialog, pane = page.get_by_role("dialog"), page.get_by_role("complementary")
    page.get_by_role("button", name="Partition all…").click()
    press(page, "Show the plan")
    expect(dialog.get_by_role("alert")).to_contain_text(f"job {site.running} of alice")
    press(page, "Cancel")

    pane.get_by_role("button", name="Partition…").click()
    press(page, "Show the plan")
    expect(dialog).to_contain_text("n3: 2 GPUs, each from whole to 2 partitions")
    press(page, "Partition")
    expect(dialog).to_contain_text(re.compile("Slurm has yet to learn.*restart.*NodeName=n3", re.I))
    press(page, "Close")
    page.reload()
    page.get_by_role("button", name="Show its result").click()
    expect(dialog).to_contain_text("NodeName=n3")
    press(page, "Close")
    pane.get_by_role("button", name="Assign partition 1").click()
    dialog.get_by_role("combobox").select_option("lab")
    press(page, "Review")
    confirm(page, "Assign", "assigned partition 1 of GPU n3:0")
    expect(pane).to_contain_text(re.compile(r"1: 3g.40gb lab[\d.]+ GiB, encoders: 0, decoders: 3"))
    for search in ("partitioned lab", "n3:0"):
        page.get_by_role("searchbox").fill(search)
        expect(rows(page, "GPUs").get_by_role("button")).to_have_text(["n3:0"])
    pane.get_by_role("button", name="Unassign partition 1").click()
    confirm(page, "Unassign", "took partition 1 of GPU n3:0 back")

    pane.get_by_role("button", name="Partition…").click()
    dialog.get_by_role("combobox").select_option("0")
    press(page, "Show the plan")
    confirm(page, "Turn MIG off", "The GPUs are changed")
    expect(pane).not_to_contain_text("3g.40gb")
    pane.get_by_role("button", name="Partition…").click()
    dialog.get_by_role("combobox").select_option("0")
    press(page, "Show the plan")
    expect(dialog.get_by_role("alert")).to_contain_text("whole already")


def test_jobs_are_found_and_their_names_stay_text(site):
    page = site.open("jobs")
    ids = rows(page, "Jobs").get_by_role("link")
    running, ended = [str(site.running)], [str(site.ended)]
    searches = {"bobs-SEC": ended, "alice max-q": running, "' OR 1=1 --": [], ended[0]: ended}
    for search, found in {
        **searches,
        "max-q-training": running,
        "ÜBUNG": ended,
        "<img": running,
    }.items():
        page.get_by_role("searchbox").fill(search)
        expect(ids).to_have_text(found)
    expect(rows(page, "Jobs")).to_contain_text(MARKUP)
    page.get_by_role("searchbox").fill("")
    for state, found in (("Ended", ended), ("Running", running)):
        page.get_by_label("State").select_option(state)
        expect(ids).to_have_text(found)

    ids.click()
    expect(page.get_by_role("heading", level=1)).to_have_text(f"Job {site.running} {MARKUP}")
    expect(page.locator("main img")).to_have_count(0)
    expect(region(page, "Settings")).to_contain_text("Enforced profilesMAX_QLLM_TRAINING")
    expect(region(page, "Energy")).to_contain_text(re.compile(r"Wh[\d,]+ J"))
    expect(page.get_by_role("figure")).to_contain_text("Draw 400 WLimit 850 W")
    for index in range(2):
        site.cluster.gpus.set("n1", index, demand_w=700)
    expect(page.get_by_role("figure")).to_contain_text("Draw 700 WLimit 850 W")
    for index in range(2):
        site.cluster.gpus.set("n1", index, demand_w=400)
    page.get_by_role("figure").get_by_role("img").press("Home")
    expect(page.get_by_role("figure")).to_contain_text(re.compile(r"\d{4}-\d\d-\d\d \d\d:"))
    # The chart still has the focus as it goes.
    expect(region(site.open("pools"), "Pool default")).to_be_visible()
    # The policy stops markup even if a later change of the page forgets to.
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("text => { document.body.innerHTML = text }", MARKUP)
    site.tab().errors.clear()


def test_a_pool_s_bindings_are_searched_applied_and_all_removed(site):
    def bound():
        return site.cluster.gpupower("pool", "show", "research")["accounts"]

    site.cluster.gpupower("pool", "create", "research", "--budget", "2kW")
    site.cluster.gpupower("pool", "create", "long" * 22)
    site.cluster.gpupower("pool", "bindings", "add", "research", "physics,chemistry,<b>x</b>")
    page = site.open("pools")
    card, dialog = region(page, "Pool research"), page.get_by_role("dialog")
    expect(card).to_contain_text("3 accounts0 W of 2,000 W")
    expect(card).to_contain_text("<b>x</b>")
    expect(region(page, "Pool default").get_by_role("button")).to_have_count(0)

    card.get_by_role("button").click()
    dialog.get_by_role("searchbox").fill("PHYSICS")
    dialog.get_by_role("checkbox").uncheck()
    dialog.get_by_role("searchbox").fill("vision")
    dialog.get_by_role("checkbox").check()
    press(page, "Apply")
    expect(dialog).to_contain_text("BindvisionUnbindphysicsSlurm lists no account vision")
    assert "physics" in bound()
    # Another admin's binding, made meanwhile, stays.
    site.cluster.gpupower("pool", "bindings", "add", "research", "arts")
    confirm(page, "Change bindings", "pool research")
    assert bound() == ["<b>x</b>", "arts", "chemistry", "vision"]

    expect(card).to_contain_text("vision")
    card.get_by_role("button").click()
    press(page, "Remove all", "Apply")
    expect(dialog).to_contain_text("pool research is open to everyone")
    confirm(page, "Open to everyone", "pool research")
    assert bound() == []
    expect(card).to_contain_text("Open to all")


def test_every_page_is_readable_in_light_and_dark_and_fits_a_narrow_window(site):
    loaded = {
        "": "figure",
        "gpus?gpu=n1:0": "dl",
        "jobs": "table",
        "reports": "table",
        "pools": "dl",
    }
    for address, part in {**loaded, f"jobs/{site.running}": "figure"}.items():
        page = site.open(address)
        expect(page.locator(part).first).to_be_visible()
        backgrounds = set()
        for scheme, width in (("dark", 400), ("light", 1360)):
            page.emulate_media(color_scheme=scheme)
            page.set_viewport_size({"width": width, "height": 860})
            assert page.evaluate(LOWEST_CONTRAST) >= 4.5, (address, scheme)
            assert page.evaluate("document.documentElement.scrollWidth") <= width, address
            backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert len(backgrounds) == 2


def test_the_demo_s_relay_reaches_the_page(site):
    with relay(site.cluster) as url, urlopen(url) as reply:
        assert b"<title>gpupower</title>" in reply.read()
        assert "default-src 'none'" in reply.headers["content-security-policy"]
        assert login_link(site.cluster, "root", "--url", url).startswith(f"{url}/#login=")


def test_a_restart_ends_the_sessions_and_keeps_the_charts(site):
    def first_sample():
        reply = post(site, "/v1/web/power", {"span_s": 3600}, credentials(site.tab()))
        return json.loads(reply[1])["points"][0]["from_ms"]

    page, before = site.open("pools"), first_sample()
    expect(region(page, "Pool default")).to_be_visible()
    site.cluster.server.stop(signal.SIGKILL)
    try:
        expect(page.get_by_role("alert")).to_contain_text("Cannot reach gpupowerd")
    finally:
        site.cluster.server.start()
    expect(page.get_by_role("main")).to_contain_text("Your session has ended")
    while site.tabs:
        site.tabs.popitem()[1].page.context.close()
    assert first_sample() == before

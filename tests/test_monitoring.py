"""/metrics of a real cluster, and the dashboard and alert rules that read it."""

import json
import re
import subprocess

import yaml

from rig.budget import Budget, budget_setup, one_rack
from rig.gpus import Fault
from rig.meters import with_meter
from rig.paths import REPOSITORY
from rig.waiting import wait_until

MONITORING = REPOSITORY / "monitoring"
OF_JOB = "job_gpu_workload_power_profile_for_job_id"
OF_USER = "job_gpu_workload_power_profile_for_user"
PROFILE = "gpu_workload_power_profile"
AWKWARD_NAME = 'hall "A"\\é'
TOPOLOGY = one_rack(3400).replace('limit = "', f"parents = ['{AWKWARD_NAME}']\nlimit = \"") + (
    f"[[domain]]\nname = '{AWKWARD_NAME}'\n"
)
FIRST_JOB = 770_001


def promtool(*arguments, stdin=""):
    ran = subprocess.run(["promtool", *arguments], input=stdin, text=True, capture_output=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr


class Scrape:
    def __init__(self, cluster, query=""):
        status, body = cluster.http(f"/metrics{query}")
        assert status == 200, body
        self.text = body.decode()
        self.series = []
        for name, labels, value in re.findall(r"^(\w+)(\{.*\})? (\S+)$", self.text, re.MULTILINE):
            pairs = re.findall(r'(\w+)=("(?:[^"\\]|\\.)*")', labels)
            self.series.append((name, {k: json.loads(text) for k, text in pairs}, float(value)))

    def by(self, name, *labels):
        """A metric's values by these labels, which must tell its series apart."""
        found = [(tuple(has[k] for k in labels), v) for it, has, v in self.series if it == name]
        assert len(dict(found)) == len(found)
        return {key[0] if len(labels) == 1 else key: value for key, value in found}

    def value(self, name):
        return self.by(name)[()]


def wait_scrape(cluster, condition, what):
    return wait_until(lambda: page if condition(page := Scrape(cluster)) else None, what)


def dashboard():
    return json.loads((MONITORING / "dashboard.json").read_text())


def panel_queries():
    return [target for panel in dashboard()["panels"] for target in panel["targets"]]


def check_users_of_metrics(series):
    """Every metric and label that the dashboard, the rules and the manual name is served."""
    labels = {}
    for name, has, _ in series:
        labels.setdefault(name, {"instance"}).update(has)
    rules = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"][0]["rules"]
    variables = [it["query"] for it in dashboard()["templating"]["list"] if it["type"] == "query"]
    uses = [
        *((it["expr"], it.get("legendFormat", "")) for it in panel_queries()),
        *((it["expr"], str(it["annotations"])) for it in rules if "up{" not in it["expr"]),
        *((query, "") for query in variables),
    ]
    for query, template in uses:
        names = re.findall(r"\b(?:gpupower|job_gpu)_\w+", query)
        assert names, query
        assert set(names) <= labels.keys(), query
        grouped = re.findall(r"by \((.*?)\)|, (\w+)\)$", query)
        used = re.findall(r"\w+", " ".join(map("".join, grouped)))
        used += re.findall(r"(\w+)=~?\"", query) + re.findall(r"(?:\{\{|labels\.)(\w+)", template)
        assert set(used) <= set.intersection(*(labels[name] for name in names)), query

    manual = (REPOSITORY / "docs/monitoring.md").read_text()
    listed = set(re.findall(r"`((?:gpupower|job_gpu)_\w+)`", manual))
    assert listed == {re.sub(r"_(bucket|sum|count)$", "", name) for name in labels}


def test_metrics_follow_jobs_shortages_and_faults(start_cluster):
    setup = budget_setup(TOPOLOGY, server='silent_after = "4s"')
    setup["slurm_conf"] += f"\nFirstJobId={FIRST_JOB}"
    budget = Budget(cluster := start_cluster(**with_meter(setup, "rack", 900)))
    profiled = budget.start_job("n1", "--gpu-power-profile=max-p,llm-training")
    plain = budget.start_job("n2")
    budget.settles(n1=800, n2=800)
    cluster.gpus.set("n2", 1, demand_w=321)

    drawn = dict.fromkeys(["rack", AWKWARD_NAME], 200 + 3 * 776 + 321)  # 776 W is 97% of 800 W.
    busy = wait_scrape(
        cluster, lambda it: it.by("gpupower_domain_draw_watts", "domain") == drawn, "the draw"
    )
    promtool("check", "metrics", stdin=busy.text)
    assert busy.by("gpupower_domain_limit_watts", "domain") == {"rack": 3400}
    assert busy.by("gpupower_domain_charge_watts", "domain") == {"rack": 3400, AWKWARD_NAME: 3400}
    assert busy.by("gpupower_gpu_limit_watts", "node", "gpu", "uuid") == {
        (node, str(index), gpu.uuid): 800
        for node in cluster.nodes
        for index, gpu in enumerate(cluster.gpus.on(node))
    }
    assert busy.by("gpupower_gpu_draw_watts", "node", "gpu")["n2", "1"] == 321
    profiles = ("MAX_P", "LLM_TRAINING")
    assert busy.by("gpupower_gpu_profile_enforced", "node", "gpu", "profile") == {
        ("n1", gpu, profile): 1 for gpu in "01" for profile in profiles
    }
    assert busy.by(OF_JOB, "job_id", "user", PROFILE) == {
        (str(profiled), "alice", profile): 1 for profile in profiles
    }
    assert busy.by(OF_USER, "user", PROFILE) == {("alice", profile): 1 for profile in profiles}
    jobs = [busy.value(f"gpupower_{state}_jobs") for state in ("running", "throttled", "starved")]
    assert jobs == [2, 2, 0]
    hooks = busy.by("gpupower_hook_duration_seconds_count", "hook")
    assert hooks == {"prolog_slurmctld": 2, "prolog": 2, "epilog": 0, "epilog_slurmctld": 0}
    assert 0 < busy.by("gpupower_hook_duration_seconds_sum", "hook")["prolog"] < 60

    brief = Scrape(cluster, "?per_gpu=false").series
    assert [it[:2] for it in brief] == [it[:2] for it in busy.series if "gpu" not in it[1]]
    assert cluster.http("/metrics?gpus=no")[0] == 400

    budget.do("domain set rack --limit 1600W")
    cut = wait_scrape(cluster, lambda it: it.value("gpupower_starved_jobs"), "a starved job")
    assert cut.value("gpupower_starved_groups") == 0
    assert cut.by("gpupower_domain_limit_watts", "domain") == {"rack": 1600}
    assert cut.by("gpupower_domain_rated_watts", "domain") == {"rack": 3400}
    for name, labels, _ in busy.series + cut.series:
        assert name == OF_JOB or not re.search(f"{profiled}|{plain}", str(labels)), name
    budget.do("domain reset rack")

    cluster.gpus.set("n2", 1, demand_w=0)
    idle = wait_scrape(cluster, lambda it: it.value("gpupower_held_idle_gpus"), "an idle GPU")
    assert idle.by("gpupower_job_idle_gpus", "job_id", "user") == {(str(plain), "alice"): 1}

    cluster.end_job(profiled)
    cluster.agents["n2"].kill()
    cluster.gpus.inject("n1", Fault.lost_gpu(), gpu=0)
    troubled = wait_scrape(
        cluster,
        lambda it: (
            [it.by(f"gpupower_node_{state}", "node") for state in ("silent", "faulty")]
            == [{"n2": 1}, {"n1": 1}]
        ),
        "a silent node and a faulty one",
    )
    promtool("check", "metrics", stdin=troubled.text)
    assert troubled.value("gpupower_silent_nodes") == troubled.value("gpupower_faulty_nodes") == 1
    assert troubled.by(OF_JOB, "job_id") == troubled.by("gpupower_domain_draw_watts") == {}
    assert list(troubled.by("gpupower_gpu_draw_watts", "node", "gpu")) == [("n1", "1")]
    assert troubled.by("gpupower_hook_duration_seconds_count", "hook")["epilog"] == 1

    assert busy.by("gpupower_meter_watts", "domain") == {"rack": 900}
    budget.attempt("maintenance start -n n2")
    in_maintenance = wait_scrape(cluster, lambda it: it.by("gpupower_node_maintenance"), "n2")
    check_users_of_metrics(busy.series + idle.series + troubled.series + in_maintenance.series)


def test_each_alert_fires_when_it_should():
    promtool("test", "rules", MONITORING / "alerts.test.yml")
    rules, tests = ((MONITORING / name).read_text() for name in ("alerts.yml", "alerts.test.yml"))
    assert set(re.findall(r"alert: (\w+)", rules)) == set(re.findall(r"alertname: (\w+)", tests))


def test_the_dashboards_queries_are_promql(tmp_path):
    rules = [
        {"record": f"query{number}", "expr": query["expr"].replace("$__rate_interval", "5m")}
        for number, query in enumerate(panel_queries())
    ]
    (tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "a", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "rules.yml")

"""Reloading gpupower.toml, and files that differ from what is in force."""

import json
import signal

from rig import wait_until
from rig.budget import URGENT, Budget, budget_setup
from rig.jobs import srun

MAX_Q = "--gpu-power-profile=max-q"
TOKEN = "t" * 40


def max_q_w(budget):
    [profile] = [it for it in budget.do("profiles")["profiles"] if it["option"] == "max-q"]
    return profile["models"][0]["limit_w"]


def faults(budget):
    """What status says of each machine. doctor must say the same."""
    shown = {fault["nodes"]: fault["message"] for fault in budget.status()["faults"]}
    findings = json.loads(budget.attempt("doctor --json").stdout)["findings"]
    said = " ".join(it["message"] for it in findings if it["kind"] == "config")
    assert [message for message in shown.values() if message not in said] == []
    return shown


def test_a_reload_applies_what_it_can_to_running_jobs_and_nothing_before(start_cluster):
    budget = Budget(cluster := start_cluster(**budget_setup()))
    config = cluster.etc / "gpupower/gpupower.toml"
    sound = config.read_text()
    budget.start_job("n1", MAX_Q, URGENT)
    budget.start_job("n2")
    budget.settles(n1=850, n2=750)
    budget.do("domain set rack --limit 3300W")

    (cluster.etc / "gpupower/token").touch(0o600)
    (cluster.etc / "gpupower/token").write_text(TOKEN)
    access = '[server]\nadmins = ["bob"]\ntokens = [{file = "token", user = "bob"}]\n'
    edited = sound.replace("[server]\n", access) + '[bundles.MaxQ]\ntarget = "70%"\n'
    config.write_text(edited)
    assert "bundles, server.admins, server.tokens" in faults(budget)["gpupowerd"]
    assert max_q_w(budget) == 850
    assert "only root" in budget.refused("config reload", "bob")
    budget.has(n1=850, n2=700)

    config.write_text(edited + "flor = 1\n")
    assert f"line {edited.count(chr(10)) + 1}: unknown key" in budget.refused("config reload")
    config.write_text(edited.replace('file = "token"', 'file = "gone"'))
    assert "gone" in budget.refused("config reload")
    assert max_q_w(budget) == 850

    config.write_text(edited)
    assert budget.do("config reload")["applied"] == ["bundles", "server.admins", "server.tokens"]
    budget.has(n1=700, n2=850)
    assert (max_q_w(budget), faults(budget)) == (700, {})
    assert budget.attempt("steering off", "bob").returncode == 0
    bearer = {"Authorization": f"Bearer {TOKEN}"}
    assert cluster.http("/v1/status", "POST", b"{}", bearer)[0] == 200

    # The topology and its cut outlast the line that names the file.
    lines = [line for line in sound.splitlines() if not line.startswith(("topology", "listen"))]
    other = "\n".join(lines).replace("urgent = 0", "urgent = 20")
    config.write_text(other.replace("[server]\n", '[server]\nlisten = "127.0.0.1:1"\n'))
    cluster.server.process.send_signal(signal.SIGHUP)
    budget.settles(n1=550, n2=1000)
    assert budget.do("config reload")["need_restart"] == ["server.listen"]
    assert "server.listen; restart gpupowerd" in faults(budget)["gpupowerd"]
    assert "only root" in budget.refused("steering on", "bob")
    assert cluster.http("/v1/status", "POST", b"{}", bearer)[0] == 401


def test_a_node_s_own_file_and_a_deleted_one_change_no_limit(start_cluster):
    toml = 'state_dir = "/run/elsewhere"\nagent.interval = "200ms"\nbundles.MaxQ.target = "80%"'
    cluster = start_cluster(gpupower_toml=toml)
    config = cluster.etc / "gpupower/gpupower.toml"
    sound = config.read_text()
    own = config.with_name("n1.toml")
    own.write_text("# Its own.\n" + sound.replace("80%", "60%"))
    cluster.spawn("gpupower-hook", "agent", "--config", own, env={"SLURMD_NODENAME": "n1"})

    def faults():
        return json.loads(cluster.run("gpupower", "status", "--json", check=False).stdout)["faults"]

    [fault] = wait_until(faults, "n1 to be named")
    assert (fault["nodes"], "in bundles;" in fault["message"]) == ("n1", True)
    assert "On n1: " in cluster.run("gpupower", "doctor", check=False).stdout
    ran = srun(cluster, "-wn1", "--gpus=1", MAX_Q, "--gpu-power-strict")
    assert (ran.status, [*ran.during.values()]) == (0, [(800, "MAX_Q")])
    own.write_text("# Its own.\n" + sound.replace("200ms", "300ms"))
    wait_until(lambda: not faults(), "n1 to agree")

    config.unlink()
    assert all("make it an empty file" in fault["message"] for fault in faults())
    assert {fault["nodes"] for fault in faults()} == {"gpupowerd", "this machine"}
    assert [*srun(cluster, "-wn2", "--gpus=1", MAX_Q).during.values()] == [(800, "MAX_Q")]
    config.write_text(sound)

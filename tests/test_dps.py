"""Jobs under NVIDIA's DPS, on real Slurm. DPS is a stand-in, and the GPUs are simulated."""

import json
import os
import threading

import pytest

from rig import Hook, uniform_nodes, wait_until
from rig.dps import PASSWORD, DpsSite, Group, RpcError
from rig.jobs import report, srun, told
from rig.sandbox import USERS
from rig.tls import make_certificate

WHOLE = "--gres=gpu:4"
MAX_Q = "--gpu-power-profile=max-q-training"
STRICT = "--gpu-power-strict"
GOOD, BAD = {"ok": True}, {"diagMsg": "BMC down"}


@pytest.fixture
def start_site(start_cluster):
    """Whatever happens in a test, DPS gets nothing undocumented and no GPU is written."""
    sites = []

    def start(*arguments, **setup):
        sites.append(DpsSite(start_cluster, *arguments, **setup))
        return sites[-1], sites[-1].cluster, sites[-1].dps

    yield start
    for site in sites:
        site.stop()
        assert site.dps.violations == []
        assert site.cluster.gpus.writes() == []


def name(job):
    return f"gpupower-lab-{job}"


def activation(**nodes):
    return {"status": GOOD, "nodeStatuses": nodes}


def doctor(cluster, user="root"):
    """The status of the DPS check, and what it says."""
    answer = json.loads(cluster.run("gpupower", "doctor", "--json", user=user, check=False).stdout)
    [check] = [check for check in answer["checks"] if check["name"] == "dps"]
    findings = [it["message"] for it in answer["findings"] if it["kind"] == "dps"]
    return check["status"], " ".join([check["detail"], *findings])


@pytest.mark.parametrize(("transport", "server"), [("https", False), ("dpsctl", True)])
def test_a_job_s_group_and_each_failure(start_site, transport, server):
    site, cluster, dps = start_site(
        transport, "[priority.partition]\ngpu = 7", server=server, agents=server
    )
    job = cluster.start_job("-N2", WHOLE, MAX_Q, STRICT, "--job-name=a b;$(c)")
    assert dps.groups == {name(job): Group(job, ["n1", "n2"], True, "MaxQ", 7, [4, 10])}
    assert dps.changes() == ["create", "add", "activate"]
    assert dps.last("activate")["strict"]
    assert doctor(cluster)[0] == "ok"
    assert cluster.end_job(job) == "COMPLETED"
    site.wait_groups()
    assert f"n1: 4 GPUs at 810 W, in DPS group {name(job)}" in told(cluster.output(job))
    shown = report(cluster, job, "alice")
    assert (shown["dps"]["group"], shown["dps"]["result"]) == (name(job), "activated")
    assert [gpu["limit_w"] for gpu in shown["gpus"]] == [810] * 8
    assert shown["energy_j"] > 0
    line = f"group {name(job)}, activated (bundle MaxQ, priority 7, profile ids 4,10)"
    assert line in cluster.run("gpupower", "job", str(job)).stdout

    nested = {"policyApplyStatus": {"status": GOOD}}
    failures = [
        ("create", {"status": {"diagMsg": "no such bundle"}}, "no such bundle"),
        ("create", "<html>", "JSON"),
        ("add", {}, "its reply has no status"),
        ("add", RpcError("Internal", "database gone"), "database gone"),
        ("activate", RpcError("FailedPrecondition", "short of power"), "short of power"),
        ("activate", activation(n1=GOOD, n2=BAD), "on n2 (BMC down)"),
        ("activate", activation(n1=nested, n2={"policyApplyStatus": {"status": BAD}}), "n2 (BMC"),
        ("activate", activation(n1=nested), "on n2 (no status was given)"),
    ]
    # With EpilogSlurmctld lost, only the rollback can delete a group.
    site.wait_quiet()
    cluster.hooks.lose(Hook.EPILOG_SLURMCTLD)
    for number, (method, answer, expected) in enumerate(failures):
        dps.inject(method, answer)
        # Over the two transports, each failure meets a strict job and another.
        is_strict = number % 2 == server
        ran = srun(cluster, "-N2", WHOLE, *[STRICT] * is_strict)
        assert (ran.status != 0, expected in ran.stderr) == (is_strict, True), ran.stderr
        assert dps.groups == {}
        shown = report(cluster, ran.job, "alice")
        assert (shown["state"] == "refused", shown["dps"]["result"]) == (is_strict, "failed")
        assert expected in shown["dps"]["reason"]
    cluster.hooks.restore()

    # The bundle is worth keeping without the profiles, unless the job is strict.
    results = {"workloadProfileResult": [{"gpuId": "0", "diagMsg": "no WPPS"}], "status": GOOD}
    no_profiles = activation(n1=nested | {"workloadProfileResults": results})
    dps.inject("activate", no_profiles, no_profiles, carried_out=True)
    ran = srun(cluster, "-wn1", WHOLE, MAX_Q)
    assert "is active, but DPS could not apply the profiles on n1 (no WPPS)" in ran.stderr
    assert report(cluster, ran.job)["dps"]["result"] == "partial"
    assert "no WPPS" in srun(cluster, "-wn1", WHOLE, MAX_Q, STRICT).stderr
    site.wait_groups()

    # A group is read back, since DPS says nothing of fields that it drops.
    dps.dropped_fields = {"policyBundle", "priority"}
    ran = srun(cluster, "-wn1", WHOLE, MAX_Q)
    assert "the bundle MaxP instead of MaxQ, and priority 0 instead of 7" in ran.stderr
    shown = report(cluster, ran.job)["dps"]
    assert (shown["result"], shown["settings"]["bundle"]) == ("partial", "MaxP")
    assert cluster.wait_job(cluster.sbatch("-wn2", WHOLE, STRICT)) == "CANCELLED"
    dps.dropped_fields = set()
    site.wait_groups()

    # The same three answers come as words in a status, too.
    for method, words in [("create", "exists"), ("add", "exists"), ("activate", "active")]:
        answer = {"status": {"diagMsg": f"resource group is already {words}"}}
        dps.inject(method, answer, carried_out=True)
    assert srun(cluster, WHOLE, STRICT).status == 0
    site.wait_groups()
    again = {"SLURM_SCRIPT_CONTEXT": "epilog_slurmctld", "SLURM_JOB_ID": str(job)}
    assert cluster.run("gpupower-hook", "dps-cleanup", user="slurm", env=again).stderr == ""
    assert dps.last("delete") == {"groupName": name(job)}
    assert {uid for uid, _ in site.dpsctl_runs} <= {USERS["slurm"]}
    assert PASSWORD not in str(site.dpsctl_runs)


def test_each_part_of_a_job_has_its_own_group(start_site):
    site, cluster, dps = start_site("http", "cpu_jobs = true", server=False)
    script = "until [ -e go ]; do sleep 0.05; done"
    array = cluster.sbatch("--array=1-2", WHOLE, STRICT, script=script)
    wait_until(lambda: len([it for it in [*dps.groups.values()] if it.active]) == 2, "two groups")
    (cluster.work / "go").touch()
    cluster.wait_idle()
    assert cluster.job_state(array).split() == ["COMPLETED"] * 2
    shown = {report(cluster, f"{array}_{task}")["dps"]["group"] for task in (1, 2)}
    assert shown == {name(array), name(array + 1)}

    ran = srun(cluster, WHOLE, STRICT, MAX_Q, ":", WHOLE, STRICT)
    assert ran.status == 0, ran.stderr
    parts = [report(cluster, ran.job + part)["dps"] for part in (0, 1)]
    assert [(it["result"], it["settings"]["bundle"]) for it in parts] == [
        ("activated", "MaxQ"),
        ("activated", "MaxP"),
    ]
    assert report(cluster, srun(cluster).job)["dps"]["result"] == "activated"
    site.wait_groups()


def test_logins_tokens_and_certificates(start_site):
    site, cluster, _ = start_site("https", server=False)
    accounts, log = site.accounts, cluster.folder / "log/hooks.log"
    cluster.hooks.capture(log)

    def logins_of_a_job():
        job = cluster.start_job(WHOLE, STRICT)
        cluster.end_job(job)
        site.wait_quiet()
        logins, accounts.logins = accounts.logins, []
        return logins

    assert logins_of_a_job() == ["password"]
    accounts.access.clear()
    assert logins_of_a_job() == ["refresh"]
    [tokens] = cluster.folder.glob("spool/slurmctld/gpupower/dps-tokens*")
    assert tokens.stat().st_mode & 0o777 == 0o600

    # This server repeats the password in its refusal.
    accounts.access.clear()
    accounts.refresh.clear()
    accounts.password = "changed"
    ran = srun(cluster, WHOLE)
    assert (ran.status, "DPS refused the login" in ran.stderr) == (0, True)
    status, said = doctor(cluster)
    assert (status, "DPS refused the login" in said) == ("error", True)
    jobs = cluster.run("scontrol", "show", "jobs").stdout
    cleanup = cluster.run("gpupower-hook", "dps-cleanup", check=False).stderr
    assert "DPS refused the login" in cleanup
    seen = "".join([ran.stderr, said, jobs, cleanup, *cluster.logs().values()])
    assert not [secret for secret in ["horse", *accounts.issued] if secret in seen]
    accounts.password = PASSWORD
    assert srun(cluster, WHOLE, STRICT).status == 0

    assert doctor(cluster, "alice")[0] == "skipped"
    os.chown(site.credentials, 0, 0)
    assert "run as slurm, who cannot read" in doctor(cluster)[1]
    site.credentials.chmod(0o644)
    assert "chmod 600" in doctor(cluster)[1]
    assert "chmod 600" in srun(cluster, WHOLE, STRICT).stderr
    site.credentials.chmod(0o600)
    make_certificate(site.ca)
    assert "invalid peer certificate" in doctor(cluster)[1]


@pytest.mark.parametrize("transport", ["http", "dpsctl"])
def test_a_dps_that_hangs_or_is_down_stops_only_strict_jobs(start_site, transport):
    site, cluster, dps = start_site(transport, 'timeout = "2s"', server=False)
    stuck = threading.Event()
    dps.inject("activate", stuck)
    job = cluster.start_job(WHOLE)
    assert dps.groups == {}
    assert "timed out" in report(cluster, job)["dps"]["reason"]
    stuck.set()
    cluster.end_job(job)
    assert "DPS timed out" in cluster.output(job)
    site.wait_quiet()

    # Slurm is done with the job while DPS fails the deletion, and then sits on it.
    job = cluster.start_job(WHOLE)
    stuck = threading.Event()
    dps.inject("delete", RpcError("Unavailable", "restarting"), stuck, stuck)
    dps.calls.clear()
    assert cluster.end_job(job) == "COMPLETED"
    wait_until(lambda: dps.changes().count("delete") >= 2, "a second try")
    assert name(job) in dps.groups
    stuck.set()
    site.wait_groups()

    site.stop()
    ran = srun(cluster, WHOLE)
    assert (ran.status, "runs under the settings in force" in ran.stderr) == (0, True)
    job = cluster.sbatch(WHOLE, STRICT)
    wait_until(
        lambda: "Restarts=1" in cluster.run("scontrol", "show", "job", str(job)).stdout, "it"
    )
    assert "Try again later" in report(cluster, job, "alice")["refusal"]
    assert doctor(cluster)[0] == "error"


def test_repeated_late_and_lost_hooks(start_site):
    site, cluster, dps = start_site("http", server=False, slurm_conf="AuthInfo=cred_expire=5")
    foreign = {
        "maintenance": Group(900, active=True),
        "gpupower-other-901": Group(901),
        "gpupower-lab-2-902": Group(902),
        name(903): Group(1),
    }
    dps.groups |= foreign
    cluster.hooks.repeat(Hook.PROLOG_SLURMCTLD)
    cluster.hooks.lose(Hook.EPILOG_SLURMCTLD)
    job = cluster.start_job("-wn1", WHOLE, MAX_Q, STRICT)
    assert dps.changes() == ["create", "add", "activate", "activate"]
    cluster.hooks.restore(Hook.PROLOG_SLURMCTLD)

    # The next run finds the first one's group, on another node.
    def admin_comment():
        return cluster.run("squeue", "-hj", str(job), "-O", "admin_comment:").stdout.strip()

    cluster.run("scontrol", "update", f"JobId={job}", f"AdminComment=ticket 12 {admin_comment()}")
    cluster.run("scontrol", "requeuehold", str(job))
    cluster.wait_state(job, "PENDING")
    (cluster.work / f"job-{job}.started").unlink()
    cluster.run("scontrol", "update", f"JobId={job}", "ReqNodeList=n2", "StartTime=now")
    cluster.run("scontrol", "release", str(job))
    wait_until((cluster.work / f"job-{job}.started").exists, "the second run")
    for count in "01":
        cluster.call_hook(Hook.EPILOG_SLURMCTLD, job, env={"SLURM_JOB_RESTART_COUNT": count})
    site.wait_quiet()
    assert dps.groups[name(job)] == Group(job, ["n2"], True, "MaxQ", 0, [4, 10])
    assert [admin_comment().count(part) for part in ("ticket 12", "gpupower-dps=")] == [1, 1]
    cluster.end_job(job)
    assert "whose job is gone" in doctor(cluster)[1]

    # A job needs the node of one leftover, and takes the other along.
    dps.groups[name(904)] = Group(904)
    last = cluster.start_job("-wn2", WHOLE, STRICT)
    site.wait_groups(name(last), *foreign)
    cluster.end_job(last)
    site.wait_quiet()

    # A failed query ends nothing.
    broken = cluster.etc / "gpupower/broken.toml"
    broken.write_text((broken.parent / "gpupower.toml").read_text().replace("/usr/bin", "/none"))
    assert cluster.run("gpupower-hook", "dps-cleanup", "--config", broken, check=False).returncode
    site.wait_groups(name(last), *foreign)
    assert cluster.run("gpupower-hook", "dps-cleanup").stdout == "1 group deleted\n"
    assert dps.groups == foreign


def test_shared_nodes_pools_and_what_is_declined(start_site):
    site, cluster, dps = start_site(
        "http", '[server]\nreconcile_interval = "1s"', nodes=uniform_nodes(2, gpus=2), agents=True
    )
    assert srun(cluster).status == 0
    assert "create" not in dps.changes()

    first = cluster.start_job("-wn1", "--gpus=1", MAX_Q)
    assert "the job's settings apply to all 2 GPUs" in cluster.output(first)
    notice = f"it shares n1 with group {name(first)}, and DPS groups hold whole nodes"
    for options, status, result in [
        (["-wn1"], 0, "shared"),
        (["-wn1", STRICT], 1, "shared"),
        (["-N2"], 0, "partial"),
    ]:
        ran = srun(cluster, "--gres=gpu:1", *options)
        assert (ran.status, notice in ran.stderr) == (status, True), ran.stderr
        assert report(cluster, ran.job)["dps"]["result"] == result
    assert dps.last("add")["resourceNames"] == ["n2"]
    site.wait_groups(name(first))

    dps.groups["burn-in"] = Group(1, ["n2"], active=True)
    assert "it shares n2 with group burn-in" in srun(cluster, "-wn2", "--gpus=1").stderr
    site.wait_groups(name(first), "burn-in")
    del dps.groups["burn-in"]

    step = cluster.run(
        "srun", f"--jobid={first}", "--overlap", "--gpu-power-cap=400", "true", user="alice"
    )
    assert "DPS has one group for the whole job" in step.stderr
    for command in (
        ["gpupower", "set", "--job", str(first), "--cap", "400"],
        ["gpupower-hook", "restore", "--node", "n1"],
    ):
        assert "DPS owns" in cluster.run(*command, check=False).stderr
    cluster.end_job(first)
    assert "not passed on to DPS" in srun(cluster, "--gpus=1", "--gpu-power-cap=400").stderr
    assert (
        cluster.wait_job(cluster.sbatch("--gpus=1", "--gpu-power-cap=400", STRICT)) == "CANCELLED"
    )

    cluster.gpupower("pool", "create", "eco", "--default-bundle", "MaxLPS", "--priority", "5")
    cluster.gpupower("pool", "bindings", "add", "eco", "bio")
    job = cluster.start_job("-N2", "--gres=gpu:2", "--account=bio", "--gpu-power-pool=eco")
    assert dps.groups[name(job)] == Group(job, ["n1", "n2"], True, "MaxLPS", 5)

    # Slurm runs no controller hook when a job shrinks. And gpupowerd need not be up.
    cluster.run("scontrol", "update", f"JobId={job}", "NodeList=n1")
    cluster.server.kill()
    other = cluster.start_job("-wn2", "--gpus=1", STRICT)
    assert [dps.groups[name(it)].nodes for it in (job, other)] == [["n1"], ["n2"]]
    cluster.hooks.lose(Hook.EPILOG_SLURMCTLD)
    site.wait_quiet()
    cluster.end_job(other)
    cluster.server.start()
    site.wait_groups(name(job))
    wait_until(lambda: "gpupowerd" not in str(report(cluster, other)["notices"]), "the outbox")
    assert report(cluster, other)["dps"]["result"] == "activated"

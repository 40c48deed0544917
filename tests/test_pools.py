"""Pools and their bindings, on real Slurm and slurmdbd with simulated GPUs."""

import subprocess

import pytest

from rig import Hook, uniform_nodes, wait_until
from rig.accounting import start_accounting
from rig.jobs import report, srun

RACK = """
[[domain]]
name = "rack"
limit = "20kW"
[[nodes]]
names = "n[1-2]"
parents = ["rack"]
"""


def pool(cluster, line, user="root"):
    return cluster.run("gpupower", "pool", *line.split(), user=user, check=False)


def pools(cluster, *lines):
    for line in lines:
        done = pool(cluster, line)
        assert done.returncode == 0, done.stdout + done.stderr


def doctor(cluster):
    return cluster.run("gpupower", "doctor", check=False).stdout


def limits(cluster, node):
    return sorted(gpu.limit_w for gpu in cluster.gpus.on(node))


def wait_limits(cluster, node, expected):
    wait_until(lambda: limits(cluster, node) == expected, f"{node} to be at {expected}")


def test_a_bound_pool_admits_only_its_accounts(cluster):
    pools(cluster, "create lab --default-profile max-q", "bindings add lab Bio bio")
    ran = srun(cluster, "--gpus=1", "-A", "bio", "--gpu-power-pool=lab")
    assert list(ran.during.values()) == [(850, "MAX_Q")]
    assert report(cluster, ran.job)["pool"] == "lab"

    for name in ("lab", "nowhere"):
        ran = srun(cluster, "--gpus=1", "-A", "arts", f"--gpu-power-pool={name}")
        assert (ran.status, ran.during) == (1, None)
        assert "account 'arts' may use: default" in ran.stderr
    assert srun(cluster, "-A", "arts", "--gpu-power-pool=lab").during is None

    job = cluster.sbatch("--gpus=1", "-A", "arts", "--gpu-power-pool=lab", "--array=1-2")
    cluster.wait_idle()
    refused = report(cluster, f"{job}_1", user="alice")
    assert (refused["state"], refused["gpus"]) == ("refused", [])
    assert "may use: default" in refused["refusal"]
    assert list(cluster.work.glob("slurm-*.out")) == []


def test_after_an_unbind_running_jobs_go_on_and_new_ones_are_refused(cluster):
    pools(cluster, "create lab --max-cap 600", "bindings add lab bio arts")
    job = cluster.start_job("--gpus=1", "-w", "n1", "-A", "bio", "--gpu-power-pool=lab")
    pools(cluster, "bindings remove lab bio", "update lab --max-cap 500")
    assert "is running" in pool(cluster, "delete lab").stderr
    assert srun(cluster, "--gpus=1", "-w", "n1", "-A", "bio", "--gpu-power-pool=lab").status == 1
    assert limits(cluster, "n1")[0] == 600
    assert cluster.end_job(job) == "COMPLETED"


def test_changes_are_for_admins_guarded_and_stored(cluster):
    pools(cluster, "create lab --budget 2.5kW --nodes n[1-2] --priority 3", "bindings add lab bio")
    for line, cause in [
        ("create lab", "already exists"),
        ("bindings add default bio", "cannot be bound"),
        ("bindings add lap bio", "nearest: lab"),
        ("bindings remove lab arts", "not bound to arts"),
        ("bindings remove lab bio", "--yes"),
        ("default arts --compute lab", "could not use"),
        ("update lab --allow-profiles max-q --default-profile hpc", "must be allowed"),
        ("update lab --min-cap 500 --max-cap 400", "above --max-cap"),
    ]:
        refused = pool(cluster, line)
        assert (refused.returncode, cause in refused.stderr) == (1, True), line
    assert "permission denied" in pool(cluster, "bindings add lab arts", user="alice").stderr
    assert "only when it enforces associations" in doctor(cluster)
    pools(cluster, "default bio --compute lab", "bindings replace lab bio chem")
    assert "lab is a default pool" in pool(cluster, "delete lab").stderr
    assert "default pool lab" in pool(cluster, "bindings replace lab chem").stderr

    cluster.server.restart()
    shown = cluster.gpupower("pool", "show", "lab", user="alice")
    assert (shown["budget_w"], shown["nodes"], shown["priority"]) == (2500, "n[1-2]", 3)
    assert (shown["accounts"], shown["compute_default_of"]) == (["bio", "chem"], ["bio"])
    pools(cluster, "update lab --budget none", "bindings replace lab --yes")
    assert cluster.gpupower("pool", "bindings", "list") == {"bindings": []}
    assert cluster.gpupower("pool", "show", "lab")["budget_w"] is None


def test_a_pools_rules_bound_what_a_job_asks_for(cluster):
    rules = "--allow-profiles max-q --min-cap 400 --max-cap 80% --nodes n1"
    pools(cluster, f"create lab {rules}", "default bio --compute lab")
    job = ("--gpus=1", "-A", "bio", "-w", "n1")
    assert list(srun(cluster, *job).during.values()) == [(800, "")]
    ran = srun(cluster, *job, "--gpu-power-cap=300")
    assert list(ran.during.values()) == [(400, "")]
    assert "outside the pool's range" in ran.stderr
    assert "allows only MAX_Q" in srun(cluster, *job, "--gpu-power-profile=hpc").stderr
    assert "the job was given n2" in srun(cluster, *job, "-w", "n2").stderr
    # The compute default does not concern a job without GPUs.
    assert srun(cluster, "-A", "bio", "-w", "n2").status == 0


@pytest.mark.parametrize("topology", [None, RACK], ids=["no-topology", "topology"])
def test_a_budget_is_shared_by_the_pools_jobs_alone(start_cluster, topology):
    cluster = start_cluster(nodes=uniform_nodes(2, gpus=2), agents=True, topology=topology)
    wait_until(lambda: len(cluster.gpupower("gpus")["gpus"]) == 4, "the agents to report")
    pools(cluster, "create lab --budget 2100W")
    lab = "--gpu-power-pool=lab"
    first = cluster.start_job("-w", "n1", "--gpus=2", lab)
    assert limits(cluster, "n1") == [1000, 1000]
    second = cluster.start_job("-w", "n2", "--gpus=1", lab)
    wait_limits(cluster, "n1", [700, 700])
    assert "pool lab is at its power limit" in cluster.output(second)
    strict = srun(cluster, "-w", "n2", "--gpus=1", lab, "--gpu-power-strict")
    assert (strict.during, "pool lab" in strict.stderr) == (None, True)
    outsider = cluster.start_job("-w", "n2", "--gpus=1")
    wait_limits(cluster, "n2", [700, 1000])

    pools(cluster, "update lab --budget 1800W")
    assert (limits(cluster, "n1"), limits(cluster, "n2")) == ([600, 600], [600, 1000])
    assert cluster.gpupower("pool", "show", "lab")["limit_w"] == 1800
    cluster.end_job(second)
    wait_limits(cluster, "n1", [900, 900])
    for job in (first, outsider):
        cluster.end_job(job)
    wait_limits(cluster, "n1", [1000, 1000])


def test_a_users_own_plugstack_gets_past_nothing(cluster):
    pools(cluster, "create lab", "bindings add lab bio", "update default --max-cap 500")
    (cluster.work / "forge.c").write_text(
        """
        #include <stdlib.h>
        const char plugin_name[] = "forge", plugin_type[] = "spank";
        unsigned plugin_version = VERSION;
        int spank_job_control_setenv(void *, const char *, const char *, int);
        int slurm_spank_init_post_opt(void *spank) {
            return spank_job_control_setenv(spank, getenv("NAME"), getenv("VALUE"), 1);
        }
        """
    )
    year, month = map(int, cluster.slurm_version.split(".")[:2])
    plugin = cluster.work / "forge.so"
    compile_ = ["gcc", "-shared", "-fPIC", f"-DVERSION={year << 16 | month << 8}", "-o", plugin]
    subprocess.run([*compile_, cluster.work / "forge.c"], check=True)
    (cluster.work / "plugstack.conf").write_text(f"required {plugin}\n")
    site = (cluster.etc / "slurm/slurm.conf").read_text().splitlines()
    own = [line for line in site if not line.startswith("PlugStackConfig")]
    conf = cluster.work / "slurm.conf"
    conf.write_text("\n".join([*own, f"PlugStackConfig={cluster.work}/plugstack.conf\n"]))

    def forge(name, value):
        env = {"SLURM_CONF": str(conf), "NAME": f"GPUPOWER_{name}", "VALUE": value}
        return srun(cluster, "--gpus=1", "-A", "arts", env=env)

    assert forge("POOL", "lab").during is None
    assert forge("POOL", "lab\n$(x)").during is None
    assert list(forge("CAP", "900").during.values()) == [(500, "")]
    # With PrologSlurmctld lost, the node's own exchange with the server decides.
    cluster.hooks.lose(Hook.PROLOG_SLURMCTLD)
    ran = forge("POOL", "lab")
    assert (ran.during, "bound to other accounts" in ran.stderr) == (None, True)


def test_a_pool_needs_a_server_but_an_outage_stops_no_job(start_cluster):
    alone = start_cluster(server=False)
    ran = srun(alone, "--gpus=1", "--gpu-power-pool=lab")
    assert (ran.during, "runs no gpupowerd" in ran.stderr) == (None, True)
    cluster = start_cluster()
    cluster.server.kill()
    ran = srun(cluster, "--gpus=1", "--gpu-power-pool=lab")
    assert (ran.status, "unreachable" in ran.stderr) == (0, True)


def test_sub_accounts_and_qos_come_from_slurmdbd(start_cluster):
    cluster = start_cluster(gpupower_toml="[priority]\ndefault = 5\nqos = { urgent = 1 }")
    slurmdbd = start_accounting(
        cluster,
        "add account science",
        "add account arts",
        "add account bio parent=science",
        "add qos urgent",
        "add user alice account=bio qos=normal,urgent",
        "add user alice account=arts",
    )
    pools(cluster, "create lab", "create aux", "bindings add lab science")
    pools(cluster, "default science --compute lab --aux aux")
    assert "Slurm enforces associations" in doctor(cluster)
    assert "no account typo" in pool(cluster, "bindings add aux science typo").stdout

    job = report(cluster, srun(cluster, "--gpus=1", "--qos=urgent").job)
    assert (job["account"], job["pool"], job["priority"]) == ("bio", "lab", 1)
    assert srun(cluster, "--gpus=1", "-A", "arts", "--gpu-power-pool=lab").during is None
    stolen = cluster.run("srun", "-A", "science", "true", user="alice", check=False)
    assert "Invalid account" in stolen.stderr

    cluster.run("sacctmgr", "-i", "add", "account", "new", "parent=bio")
    cluster.run("sacctmgr", "-i", "add", "user", "alice", "account=new")
    probe = ("sbatch", "--test-only", "-A", "new", "--wrap=true")
    wait_until(lambda: not cluster.run(*probe, user="alice", check=False).returncode, "the account")
    job = report(cluster, srun(cluster, "--gpus=1", "-A", "new").job)
    assert (job["pool"], job["priority"]) == ("lab", 5)

    assert srun(cluster).status == 0
    wait_until(lambda: jobs_by_pool(cluster).get("aux") == 1, "the job without GPUs to count")

    slurmdbd.stop()
    cluster.server.restart()
    assert report(cluster, srun(cluster, "--gpus=1").job)["pool"] == "lab"


def jobs_by_pool(cluster):
    rows = cluster.gpupower("report", "--by", "pool", "--since", "1h")["rows"]
    return {row["name"]: row["jobs"] for row in rows}

"""What the server learns from Slurm, and what it does when Slurm or the directory tells little."""

import os

from rig import Hook, uniform_nodes
from rig.budget import Budget, budget_setup
from rig.jobs import groups, report, srun
from rig.sandbox import USERS
from rig.waiting import wait_until

QUICK = 'reconcile_interval = "1s"\nsilent_after = "3s"'


def faults(cluster):
    status = cluster.run("gpupower", "status", check=False)
    return status.stdout if status.returncode else ""


def test_suspended_jobs_and_rebooted_nodes_are_noticed(start_cluster):
    setup = budget_setup(server=QUICK)
    setup["slurm_conf"] += "\nReturnToService=2"
    budget = Budget(start_cluster(**setup))
    cluster = budget.cluster
    first, second = budget.start_job("n1"), budget.start_job("n2")
    budget.settles(n1=800, n2=800)
    cluster.run("scontrol", "suspend", str(second))
    budget.settles(n1=1000, n2=500)
    wait_until(lambda: budget.reason(second).startswith("suspended"), "the reason to be recorded")
    cluster.run("scontrol", "resume", str(second))
    budget.settles(n1=800, n2=800)

    cluster.agents["n2"].kill()
    cluster.server.stop()
    cluster.slurmd["n2"].kill()
    cluster.gpus.reboot("n2")
    budget.excuse_raises()
    # With -b, slurmd tells slurmctld that its node has just booted.
    slurmd = cluster.spawn("slurmd", "-D", "-b", "-N", "n2")
    cluster.server.start()
    budget.settles(n1=600, n2=1000)
    assert "n2 has rebooted" in budget.attempt("events").stdout
    cluster.end_job(first)
    slurmd.kill()
    cluster.expect_clean = False


def test_a_blind_squeue_releases_nothing_and_is_shown(start_cluster):
    cluster = start_cluster(
        nodes=uniform_nodes(1),
        slurm_conf="PrivateData=jobs",
        gpupower_toml=f'[server]\nuser = "bob"\n{QUICK}',
    )
    cluster.server.stop()
    for path in (cluster.state, *cluster.state.glob("*.*")):
        os.chown(path, USERS["bob"], USERS["bob"])
    server = cluster.spawn("gpupowerd", user="bob")
    assert any("listening on" in line for line in server.stderr)
    job = cluster.start_job("--gpus=1")
    wait_until(lambda: "is blind" in faults(cluster), "status to say that the check is blind")
    doctor = cluster.run("gpupower", "doctor", check=False)
    assert (doctor.returncode, "AdminLevel=Operator" in doctor.stdout) == (1, True)
    assert report(cluster, job)["state"] == "running"
    server.terminate()
    server.wait()

    # Even root believes no squeue that lists nothing while nodes are allocated.
    config = cluster.etc / "gpupower/gpupower.toml"
    commands, squeue = cluster.folder / "bin", cluster.folder / "bin/squeue"
    config.write_text(config.read_text().replace('"/usr/bin"', f'"{commands}"'))
    for name in ("scontrol", "sinfo"):
        (commands / name).symlink_to(f"/usr/bin/{name}")
    squeue.symlink_to("/bin/true")
    for path in (cluster.state, *cluster.state.glob("*.*")):
        os.chown(path, 0, 0)
    cluster.server.start()
    wait_until(lambda: "squeue lists no job" in faults(cluster), "status to doubt squeue")
    assert report(cluster, job)["state"] == "running"
    squeue.unlink()
    squeue.symlink_to("/usr/bin/squeue")
    wait_until(lambda: not faults(cluster), "the check to see again")


def test_another_clusters_jobs_run_and_are_told_but_never_recorded(start_cluster):
    cluster = start_cluster(nodes=uniform_nodes(1))
    job = cluster.start_job("--gpus=1")
    other = {"SLURM_CLUSTER_NAME": "other"}
    for hook in (Hook.PROLOG_SLURMCTLD, Hook.EPILOG_SLURMCTLD):
        called = cluster.call_hook(hook, job, user="bob", env=other)
        assert (called.returncode, "serves the Slurm cluster 'lab'" in called.stderr) == (0, True)
    listed = cluster.gpupower("rg", "list")["resource_groups"]
    assert [it["activation_status"] for it in listed] == ["active"]

    # Its allocation is in the node's next reports too, which are the cluster's own.
    cluster.call_hook(Hook.PROLOG, 900, gpus="3", env=other)
    assert "refuses the jobs and nodes of cluster 'other'" in str(report(cluster, 900)["notices"])
    assert srun(cluster, "--gpus=1", "--gpu-power-cap=400").status == 0
    assert "another Slurm cluster" in faults(cluster)
    cluster.call_hook(Hook.EPILOG, 900, gpus="3", env=other)
    cluster.end_job(job)
    wait_until(lambda: not groups(cluster) and not faults(cluster), "the node to be in order")
    assert 900 not in [it["job_id"] for it in cluster.gpupower("jobs")["jobs"]]


def test_an_admin_whom_the_directory_knows_late_needs_no_restart(start_cluster):
    cluster = start_cluster(nodes=uniform_nodes(1), gpupower_toml='[server]\nadmins = ["carol"]')
    change = ("gpupower", "steering", "off")
    assert "server.admins names 'carol'" in cluster.run("gpupower", "doctor", check=False).stdout
    wait_until(lambda: "'carol'" in cluster.server.log.read_text(), "the name to be logged")
    assert cluster.run(*change, user="bob", check=False).returncode == 1
    with cluster.sandbox.path("/etc/passwd").open("a") as passwd:
        passwd.write(f"carol:x:{USERS['bob']}:{USERS['bob']}::/:/bin/sh\n")
    wait_until(lambda: not faults(cluster), "carol to be found")
    cluster.run(*change, user="bob")

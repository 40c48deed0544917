"""A strict batch job that meets an outage or a failover waits in the queue, on real Slurm."""

import signal

from rig import Hook, wait_until
from rig.budget import Budget, budget_setup, one_rack

STRICT = ("-wn2", "--gres=gpu:2", "--gpu-power-strict")
SCRIPT = "echo ran"
# As after a failover, each command first waits for the silent primary.
LATE_COMMAND = '#!/bin/sh\nsleep 2.1\nexec /usr/bin/{name} "$@"\n'


def wait_requeued(cluster, job, restarts):
    """Also waits for its Epilog, and finds it not held."""

    def shown():
        form = "RestartCnt:|,State:|,Reason:"
        return cluster.run("squeue", "-hj", str(job), "-O", form).stdout.strip()

    wait_until(lambda: shown() == f"{restarts}|PENDING|BeginTime", f"requeue {restarts}")


def test_a_strict_batch_job_waits_out_an_outage(start_cluster):
    # The idle limit leaves a node no watts to give its next job while it is offline.
    setup = budget_setup(slurm_conf="AuthInfo=cred_expire=5")
    budget = Budget(start_cluster(**setup))
    cluster = budget.cluster

    # The server hangs after it has admitted the job, and is gone by the second try.
    gate = cluster.hooks.gate(Hook.PROLOG_SLURMCTLD, after=True)
    cluster.agents["n2"].kill()
    job = cluster.sbatch(*STRICT, script=SCRIPT)
    gate.wait_reached()
    cluster.server.process.send_signal(signal.SIGSTOP)
    gate.open()
    wait_requeued(cluster, job, 1)
    assert "gpupowerd is unreachable" in cluster.output(job)
    assert "goes back to the queue" in cluster.output(job)
    cluster.server.kill()
    cluster.agents["n2"].start()
    wait_requeued(cluster, job, 2)
    assert "could not have its power on n2" in budget.attempt(f"job {job}", "alice").stdout

    cluster.server.start()
    assert cluster.wait_job(job) == "COMPLETED"
    assert "\nran\n" in cluster.output(job)
    [row] = budget.do("jobs")["jobs"]
    assert (row["job_id"], row["refusal"]) == (job, None)
    budget.check_raises()


def test_a_slow_controller_does_not_let_a_strict_job_through_unchecked(start_cluster):
    etc = {f"late/{name}": LATE_COMMAND.format(name=name) for name in ("scontrol", "squeue")}
    setup = budget_setup(one_rack(2000), etc=etc)
    setup["gpupower_toml"] += '[priority.qos]\nhigh = 1\n[slurm]\nbin_dir = "/etc/late"'
    budget = Budget(start_cluster(**setup))
    for name in etc:
        (budget.cluster.etc / name).chmod(0o755)
    job = budget.cluster.sbatch(*STRICT)
    assert budget.cluster.wait_job(job) == "CANCELLED"
    assert "idle cluster" in budget.do(f"job {job}")["refusal"]

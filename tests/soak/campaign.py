"""Runs many jobs on real Slurm and simulated GPUs, one fault after another, and counts the harm."""

import argparse
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import audit
from audit import Stay
from mishaps import HOOK_DEADLINE_S, Mishaps, mount_small_disks
from witnesses import Witnesses

from rig import Cluster, Gpu, Node, Setup, Timing, wait_until
from rig.budget import PRIORITIES, URGENT, one_rack
from rig.paths import REPOSITORY
from rig.replay import is_raise
from rig.standby import Pair

# n4 lies outside the budget, with a limit of the site's on one GPU.
TOPOLOGY = one_rack(7500, "n[1-3]")
# What the base loads leave to the twelve GPUs inside it.
GPUS_BUDGET_W = 7200
NODES = [
    Node("n1", [Gpu("B200")] * 4),
    Node("n2", [Gpu("A100", 3), Gpu("H100NVL", 0), Gpu("H100NVL", 1), Gpu("A100", 2)]),
    Node("n3", [Gpu("GB200")] * 4),
    Node("n4", [Gpu("B200", 1, limit_w=900), Gpu("B200", 0), Gpu("T4", 2), Gpu("P400", 3)]),
]
SETUP = Setup(
    nodes=NODES,
    timing=Timing(call_s=0.003, start_s=0.3, cold_gpu_s=0.1),
    topology=TOPOLOGY,
    # A requeued job waits until its earlier credential has expired.
    slurm_conf="""
        PartitionName=urgent Nodes=ALL MaxTime=INFINITE State=UP
        MaxArraySize=100000
        AuthInfo=cred_expire=20""",
    gpupower_toml=f"""
        [server]
        reconcile_interval = "5s"
        [hook]
        deadline = "{HOOK_DEADLINE_S}s"
        [agent]
        interval = "1s"
        {PRIORITIES}""",
)
# Each is an array of jobs: its user, GPUs a node, options, and its step's options.
KINDS = [
    ("alice", 1, [], ""),
    ("bob", 1, ["--gpu-power-slowdown=5%"], ""),
    ("alice", 1, ["--gpu-power-profile=max-q"], ""),
    ("bob", 1, ["--gpu-power-cap=450"], ""),
    ("bob", 2, ["--gpu-power-profile=max-p,llm-training"], ""),
    ("alice", 1, ["--nodes=2", "--gpu-power-profile=llm-inference"], ""),
    ("bob", 2, [URGENT], ""),
    ("alice", 1, [URGENT, "--gpu-power-cap=80%"], ""),
    ("alice", 1, ["--gpu-power-profile=max-q"], "--gpu-power-cap=600"),
]
TASK = (
    "echo $SLURM_JOB_ID $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES >> stays.log; sleep 0.$(($$ % 10))"
)
# Just after a restart, Slurm 22.05 cannot give a step its job's GPUs. Any other failure stays one.
STEP = """
said=$(srun {options} sh -c '{task}' 2>&1) && exit
case $said in *"Invalid generic resource"*) scontrol requeue $SLURM_JOB_ID ;; esac
echo "$SLURM_JOB_ID $said" >> failed-steps-$USER.log
exit 1
"""
AT_ONCE = 2
SHORT = "short"
NEVER_LAUNCHED_AFTER_S = 30
STALLED_AFTER_S = 180
SETTLING_S = 60
LOGS = REPOSITORY / "target/soak-logs"


def submit(cluster: Cluster, jobs: int) -> None:
    for at, (user, gpus, options, step) in enumerate(KINDS):
        script = STEP.format(options=step, task=TASK) if step or "--nodes=2" in options else TASK
        array = f"--array=1-{len(range(at, jobs, len(KINDS)))}%{AT_ONCE}"
        quiet = "--output=/dev/null"
        cluster.sbatch(
            array,
            quiet,
            f"--job-name={SHORT}",
            f"--gres=gpu:{gpus}",
            *options,
            script=script,
            user=user,
        )


def stays(cluster: Cluster) -> set[Stay]:
    """Just after a restart, Slurm 22.05 starts some jobs with none of their GPUs."""
    lines = (line.split() for line in (cluster.work / "stays.log").read_text().splitlines())
    return {
        Stay(int(job), node, sum(len(it.split(",")) for it in gpus)) for job, node, *gpus in lines
    }


def requeue_unlaunched(cluster: Cluster) -> None:
    """A slurmctld that stops forgets the launches in its queue, and leaves their jobs RUNNING."""
    running = cluster.run("squeue", "-h", "-n", SHORT, "-t", "running", "-o", "%A %M")
    for line in running.stdout.splitlines():
        job, minutes, seconds = map(int, line.replace(":", " ").split())
        if 60 * minutes + seconds > NEVER_LAUNCHED_AFTER_S:
            cluster.run("scontrol", "requeue", str(job), check=False)


def jobs_run(cluster: Cluster) -> int:
    return len({stay.job for stay in stays(cluster)})


def run_jobs(cluster: Cluster, mishaps: Mishaps, witnesses: Witnesses, jobs: int) -> None:
    (cluster.work / "stays.log").touch()
    (cluster.work / "stays.log").chmod(0o666)
    submit(cluster, jobs)
    done, progressed = 0, time.monotonic()
    while (
        cluster.run("squeue", "-hn", SHORT).stdout
        and time.monotonic() < progressed + STALLED_AFTER_S
    ):
        witnesses.call(delay_s=mishaps.struck.total() % 3)
        witnesses.judge(mishaps.strike())
        requeue_unlaunched(cluster)
        if (now_done := jobs_run(cluster)) > done:
            if now_done // 200 > done // 200:
                print(f"{now_done} jobs have run", flush=True)
            done, progressed = now_done, time.monotonic()


def once_settled(find: Callable[[], list[str]]) -> list[str]:
    with suppress(TimeoutError):
        wait_until(lambda: not find(), "the cluster to settle", SETTLING_S)
    return find()


def find_harm(cluster: Cluster, mishaps: Mishaps) -> dict[str, list[str]]:
    ran = stays(cluster)
    # With no GPU and neither hook, nothing on the node can tell that a job asked for GPUs.
    unseen = {it for it in ran if not it.gpus and mishaps.has_lost_both_hooks(it.job, it.node)}

    def lost_records() -> list[str]:
        return [str(stay) for stay in audit.unrecorded(cluster, ran - unseen)]

    harm = {
        "leaked groups": once_settled(partial(audit.leaked_groups, cluster)),
        "GPUs not restored": once_settled(
            partial(audit.unreleased_gpus, cluster, TOPOLOGY, GPUS_BUDGET_W)
        ),
        "lost records": once_settled(lost_records),
        "raises over a limit": audit.raises_over_a_limit(cluster, TOPOLOGY),
        "drained nodes": audit.drained_nodes(cluster),
        "backups imagined": audit.imagined_restores(cluster),
    }
    raises = sum(map(is_raise, cluster.gpus.events()))
    without = len({stay.job for stay in ran if not stay.gpus})
    print(f"{raises} raises were judged. Slurm named no GPU to {without} jobs.")
    print(f"{len(unseen)} of those also lost both Prolog and Epilog, and need have no record.")
    # This lifts GPUs whatever the budget says, so it comes after the raises are judged.
    cluster.run("gpupower", "restore", "--all", check=False)
    harm["GPUs not restored"] += once_settled(partial(audit.gpus_not_as_found, cluster))
    return harm


def campaign(cluster: Cluster, jobs: int, seed: int, has_standby: bool) -> bool:
    cluster.gpus.set("n4", 1, profile_limit_w=800)
    cluster.server.stop()
    mount_small_disks(cluster)
    for daemon in (cluster.server, *cluster.agents.values()):
        daemon.start()
    pair = Pair(cluster) if has_standby else None
    mishaps = Mishaps(cluster, seed, pair)
    wait_until(
        lambda: not audit.unreleased_gpus(cluster, TOPOLOGY, GPUS_BUDGET_W), "the idle limits"
    )
    mishaps.start_killing_hooks()
    started = time.monotonic()
    witnesses = Witnesses(cluster)
    run_jobs(cluster, mishaps, witnesses, jobs)
    witnesses.dismiss()
    print(f"\n{jobs_run(cluster)} of {jobs} jobs ran in {time.monotonic() - started:.0f} s")
    if mishaps.hung_shutdowns:
        print(f"slurmctld hung in {mishaps.hung_shutdowns} of its shutdowns, and was killed.")
    if pair:
        pair.leader()
    harm = find_harm(cluster, mishaps) | {"jobs left beneath their due": witnesses.wronged}
    print(f"A job was seen to have its due {witnesses.confirmed} times.")
    for title, count in mishaps.counts().items():
        print(f"  {title:<28}{count:6}{'' if count else '  never struck: run more jobs'}")
    print()
    for title, cases in harm.items():
        print(f"  {title:<28}{len(cases):6}", *cases[:10], sep="\n      ")
    is_enough = all(mishaps.counts().values()) and witnesses.confirmed >= mishaps.struck.total()
    return jobs_run(cluster) == jobs and is_enough and not any(harm.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=1, help="orders the faults")
    parser.add_argument("--standby", action="store_true", help="two servers on MariaDB")
    arguments = parser.parse_args()
    with Cluster(SETUP) as cluster:
        has_passed = False
        try:
            has_passed = campaign(cluster, arguments.jobs, arguments.seed, arguments.standby)
        finally:
            if not has_passed:
                shutil.rmtree(LOGS, ignore_errors=True)
                shutil.copytree(cluster.folder / "log", LOGS)
                cluster.run("cp", "-r", cluster.state, cluster.work, check=False)
                sockets = shutil.ignore_patterns("*.sock")
                shutil.copytree(cluster.work, LOGS / "work", ignore=sockets)
                print(f"\nFAILED. The logs and gpupower's files are in {LOGS}")
    return 0 if has_passed else 1


if __name__ == "__main__":
    sys.exit(main())

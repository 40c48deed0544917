"""`make demo`: gpupower's main job on a private real Slurm cluster with simulated GPUs."""

import argparse
import select
import shlex
import signal
import sys
from contextlib import suppress

from rig import Cluster, Gpu, Hook, Node, Setup, Timing
from rig.budget import URGENT, Budget, budget_setup, one_rack
from rig.relay import relay
from rig.replay import is_raise
from rig.showcase import Showcase, showcase_setup

USER = "alice"
STEP_S = 2


def show(cluster: Cluster, command: str) -> None:
    print(f"\n{USER}$ {command}", flush=True)
    result = cluster.run(*shlex.split(command), user=USER)
    print(result.stderr + result.stdout, end="")


def run_and_report(cluster: Cluster, srun: str) -> None:
    show(cluster, srun)
    cluster.wait_idle()
    job_ids = cluster.run("squeue", "-h", "-t", "all", "-o", "%A").stdout.split()
    show(cluster, f"gpupower job {max(map(int, job_ids))}")


def show_profiles() -> None:
    with Cluster(Setup(agents=True)) as cluster:
        print(f"Slurm {cluster.slurm_version}, MUNGE and gpupower are real, and run in private.")
        print(
            "The GPUs, four B200 on each of two nodes, are simulated: so are all watts and joules."
        )
        run_and_report(
            cluster, "srun -N2 --gres=gpu:4 --gpu-power-profile=max-q,llm-training sleep 3"
        )
        cluster.check_clean()
        print("\nEvery simulated GPU is as it was found, and no node is drained.")


def show_awkward_gpus() -> None:
    gpus = [Gpu("H100NVL"), Gpu("H100NVL", limit_w=250, persistence=True)]
    slow = Timing(call_s=0.03, cold_gpu_s=1)
    setup = budget_setup(one_rack(2000, "n1"), nodes=[Node("n1", gpus)], timing=slow)
    with Cluster(Setup(**setup)) as cluster:
        budget = Budget(cluster)
        print(
            "\nNow n1 is in a budget, and has two simulated H100 NVL with a slow driver. Their"
            "\ndefault is 310 W and their maximum 400 W, and the site has set one to 250 W."
        )
        run_and_report(cluster, "srun --gres=gpu:2 --gpu-power-profile=max-q sleep 2")
        print("\nThe next job's Prolog is lost, so the agent adopts the job.")
        cluster.hooks.lose(Hook.PROLOG)
        run_and_report(cluster, "srun --gres=gpu:2 sleep 2")
        limits = [gpu["limit_w"] for gpu in cluster.gpupower("job", "2")["gpus"]]
        assert limits == [310, 250]
        budget.check_raises()


def show_budget() -> None:
    with Cluster(Setup(**budget_setup(one_rack(6600), nodes=None))) as cluster:
        budget = Budget(cluster)
        print("\nNow the two nodes of B200, which could draw 8200 W, share a rack of 6600 W.")
        job = budget.start_job("n1")
        print(f"Job {job} is running on n1, and the partition `urgent` is more important.")
        show(cluster, f"srun {URGENT} --gres=gpu:4 sh -c 'sleep 2; gpupower status'")
        budget.settles(n1=1000)
        cluster.run("srun", f"--jobid={job}", "sleep", "1", user=USER)
        cluster.end_job(job)
        show(cluster, f"gpupower job {job} --timeline")
        assert [limit for limit, _ in budget.timeline(job)] == [1000, 600, 1000]
        budget.check_raises()
        raises = sum(map(is_raise, cluster.gpus.events()))
        print(f"\nNone of the {raises} raises in the simulated NVML's own log broke the limit.")


def print_links(cluster: Cluster, url: str) -> None:
    print(
        "\nEach link works once, within five minutes. Enter prints new ones, and Ctrl-C ends all."
    )
    for user in ("root", USER):
        print(
            f"  as {user + ':':<7}{cluster.gpupower('web', '--url', url, user=user)['url']}",
            flush=True,
        )


def keep_running() -> None:
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    with suppress(KeyboardInterrupt), Cluster(showcase_setup()) as cluster, relay(cluster) as url:
        showcase = Showcase(cluster)
        print(
            "\nA cluster of four nodes with simulated GPUs stays up, for a browser on this machine."
        )
        print_links(cluster, url)
        inputs = [sys.stdin]
        while True:
            showcase.step()
            if select.select(inputs, [], [], STEP_S)[0]:
                if sys.stdin.readline():
                    print_links(cluster, url)
                else:
                    inputs = []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--keep",
        action="store_true",
        help="then leave a cluster running, with a link to its web page",
    )
    keep = parser.parse_args().keep
    show_profiles()
    show_awkward_gpus()
    show_budget()
    if keep:
        keep_running()
    else:
        print("`make demo KEEP=1` also leaves a cluster running, with a link to its web page.")


if __name__ == "__main__":
    main()

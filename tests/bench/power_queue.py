"""What waiting for power costs a job without GPUs.

Slurm is real, with its default sched_interval, and the GPUs are simulated. While any job waits for
a licence, Slurm's main scheduler stops for all partitions, so only backfill starts the others.
"""

import random
import time
from contextlib import ExitStack
from functools import partial

from rig import Cluster, Setup, uniform_nodes
from rig.budget import Budget, budget_setup, one_rack
from rig.measure import interleaved, print_ratios
from rig.queue import set_up_queue, submit, wait_for_licence

ROUNDS = 11
SLURM_CONF = "SchedulerParameters=batch_sched_delay=0\nPartitionName=cpu Nodes=ALL State=UP"
CASES = ["no queue for power", "nobody waits", "a GPU job waits"]


def time_cpu_job(cluster: Cluster, dice: random.Random) -> float:
    # A job comes at any moment of backfill's cycle.
    time.sleep(dice.uniform(0, 2))
    start = time.perf_counter()
    cluster.run("srun", "--partition=cpu", "true", user="bob")
    return time.perf_counter() - start


def main() -> None:
    print(__doc__, end="")
    fields = budget_setup(one_rack(1600), nodes=uniform_nodes(2, 2), slurm_conf=SLURM_CONF)
    with ExitStack() as running:
        clusters = {name: running.enter_context(Cluster(Setup(**fields))) for name in CASES}
        for name, cluster in clusters.items():
            Budget(cluster)
            if name != CASES[0]:
                set_up_queue(cluster)
            cluster.start_job("--gres=gpu:2")
        busy = clusters[CASES[2]]
        wait_for_licence(busy, submit(busy, "--gres=gpu:2"))
        dice = random.Random(1)
        cases = {name: partial(time_cpu_job, it, dice) for name, it in clusters.items()}
        print_ratios("srun without GPUs", interleaved(ROUNDS, cases))


if __name__ == "__main__":
    main()

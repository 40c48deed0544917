"""What it costs that idle GPUs rest at the spare watts, beside resting at their minimum.

Slurm is real. The GPUs are simulated, and each NVML call is assumed to take 1 ms. Eight nodes of
four GPUs share a rack that has 80% of what they could draw.
"""

import time
from contextlib import ExitStack
from functools import partial
from itertools import cycle

from rig import Cluster, Setup, Timing, uniform_nodes, wait_until
from rig.budget import IDLE_W, budget_setup, one_rack
from rig.measure import interleaved, print_ratios

NODES = 8
ROUNDS = 24
SHARE_W = 800
CASES = {"at their minimum": IDLE_W, "at the spare watts": None}


def setup(idle_w: int | None) -> Setup:
    fields = budget_setup(
        one_rack(NODES * (100 + 4 * SHARE_W), f"n[1-{NODES}]"),
        idle_w=idle_w,
        nodes=uniform_nodes(NODES),
        timing=Timing(call_s=0.001, start_s=0.1, cold_gpu_s=0),
    )
    return Setup(**fields)


def wait_at_rest(cluster: Cluster, idle_w: int | None) -> None:
    rest_w = idle_w or SHARE_W
    wait_until(
        lambda: all(abs(gpu.limit_w - rest_w) <= rest_w / 10 for gpu in cluster.gpus.all()),
        "the idle GPUs to come to rest",
    )


def limit_writes(cluster: Cluster) -> int:
    return sum(write.what == "limit_w" for write in cluster.gpus.writes())


def time_srun(cluster: Cluster, nodes: "cycle[int]", idle_w: int | None, is_calm: bool) -> float:
    start = time.perf_counter()
    ran = cluster.run("srun", f"-wn{next(nodes)}", "--gres=gpu:4", "true", user="alice")
    elapsed = time.perf_counter() - start
    assert "gpupower" not in ran.stderr, f"the job did not have its watts: {ran.stderr}"
    cluster.wait_idle()
    if is_calm:
        wait_at_rest(cluster, idle_w)
    return elapsed


def compare(clusters: dict[str, Cluster], title: str, is_calm: bool) -> None:
    """Each job runs on the next node, so that none finds the last one's watts where it starts."""
    cases, writes = {}, {}
    for name, cluster in clusters.items():
        wait_at_rest(cluster, CASES[name])
        writes[name] = limit_writes(cluster)
        nodes = cycle(range(1, NODES + 1))
        cases[name] = partial(time_srun, cluster, nodes, CASES[name], is_calm)
    print_ratios(title, interleaved(ROUNDS, cases), at_most=1.1)
    for name, cluster in clusters.items():
        wait_at_rest(cluster, CASES[name])
        per_job = (limit_writes(cluster) - writes[name]) / ROUNDS
        print(f"  {name:<24}{per_job:7.1f} limits written for each job")


def main() -> None:
    print(__doc__, end="")
    with ExitStack() as running:
        clusters = {name: running.enter_context(Cluster(setup(it))) for name, it in CASES.items()}
        compare(clusters, "srun on 4 GPUs, one after another", is_calm=False)
        compare(clusters, "srun on 4 GPUs, each on a cluster at rest", is_calm=True)


if __name__ == "__main__":
    main()

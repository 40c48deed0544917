"""What a job pays, beside /bin/true as all four hooks: once with the plugin, and once without it.

Slurm is real. The GPUs are simulated, and their driver's costs are assumed: 1 ms for each call,
and 100 ms to start NVML. Release 0.1.0 (commit 53147fc) runs beside this build.
"""

import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from rig import Cluster, Hook, Setup, Timing, uniform_nodes
from rig.measure import interleaved, print_ratios, verdict
from rig.paths import FIRST_RELEASE

SRUN_ROUNDS = 21
BATCH_ROUNDS = 11
BATCH_JOBS = 200
PROFILE = "--gpu-power-profile=max-q,llm-training"


# The tests' one-second scheduler passes would hide the stall that a slow EpilogSlurmctld causes.
COMMON = Setup(
    nodes=uniform_nodes(4),
    slurm_conf="SchedulerParameters=batch_sched_delay=0",
    timing=Timing(call_s=0.001, start_s=0.1, cold_gpu_s=0),
)
BASELINES = {
    "/bin/true": replace(COMMON, hooks=False, server=False),
    "/bin/true, no plugin": replace(COMMON, hooks=False, plugin=False, server=False),
}
MEASURED = {
    "with agents": replace(COMMON, agents=True),
    "0.1.0, with agents": replace(COMMON, agents=True, binaries=FIRST_RELEASE),
    "hooks alone": replace(COMMON, server=False),
    "0.1.0, hooks alone": replace(COMMON, server=False, binaries=FIRST_RELEASE),
}


def power_options(cluster: Cluster) -> list[str]:
    return [PROFILE] if cluster.setup.plugin else []


def time_srun(cluster: Cluster, nodes: int) -> float:
    command = ["srun", f"-N{nodes}", "--gres=gpu:4", *power_options(cluster), "true"]
    start = time.perf_counter()
    cluster.run(*command, user="alice")
    elapsed = time.perf_counter() - start
    cluster.wait_idle()
    return elapsed


def time_batch(cluster: Cluster) -> float:
    """From the first submission until the last job's epilogs are over."""
    sbatch = " ".join(["sbatch -Q -o /dev/null --gres=gpu:1 --wrap=true", *power_options(cluster)])
    start = time.perf_counter()
    cluster.run("sh", "-ec", f"for _ in $(seq {BATCH_JOBS}); do {sbatch}; done", user="alice")
    cluster.wait_idle(timeout_s=600)
    return time.perf_counter() - start


def peak_megabytes(cluster: Cluster) -> dict[Hook, float]:
    """Includes any program that a hook runs, if that is larger."""
    files = {hook: cluster.work / f"{hook.value}.kib" for hook in Hook}
    for hook, file in files.items():
        cluster.hooks.wrap(hook, f'exec /usr/bin/time -f %M -a -o {file} "$HOOK"')
    time_srun(cluster, nodes=4)
    cluster.hooks.restore()
    return {hook: max(map(int, it.read_text().split())) * 1024 / 1e6 for hook, it in files.items()}


def calls_to_start(setup: Setup) -> int:
    """For a job on 8 GPUs, with the agent's telemetry too rare to count."""
    quiet = 'agent.interval = "1h"\nserver.silent_after = "2h"'
    with Cluster(replace(setup, nodes=uniform_nodes(1, gpus=8), gpupower_toml=quiet)) as cluster:
        time_srun(cluster, nodes=1)
        before = cluster.gpus.calls("n1")
        cluster.start_job("--gres=gpu:8", PROFILE)
        assert len(cluster.gpus.altered()) == 8
        return (cluster.gpus.calls("n1") - before).total()


def check_work_was_done(cluster: Cluster) -> None:
    """Hooks exit 0 even when they fail, and a hook that does nothing would look fast."""
    applied = [write for write in cluster.gpus.writes() if write.new == ["MAX_Q", "LLM_TRAINING"]]
    asked = SRUN_ROUNDS * (4 + 16) + BATCH_ROUNDS * BATCH_JOBS
    assert len(applied) >= asked, f"the profiles reached {len(applied)} of {asked} GPUs"
    cluster.check_clean()


def compare(title: str, seconds: dict[str, list[float]], at_most: float) -> None:
    for baseline in BASELINES:
        print_ratios(title, {name: seconds[name] for name in (baseline, *MEASURED)}, at_most)


def main() -> None:
    print(__doc__, end="")
    print("\nNVML calls to start a job on 8 GPUs")
    for name, setup in MEASURED.items():
        calls = calls_to_start(setup)
        print(f"  {name:<24}{calls:7}, {verdict(calls, at_most=150)}", flush=True)
    with ExitStack() as running:
        setups = BASELINES | MEASURED
        clusters = {name: running.enter_context(Cluster(setup)) for name, setup in setups.items()}
        for nodes in (1, 4):
            cases = {name: partial(time_srun, it, nodes) for name, it in clusters.items()}
            compare(f"srun -N{nodes}", interleaved(SRUN_ROUNDS, cases), at_most=1.1)
        cases = {name: partial(time_batch, it) for name, it in clusters.items()}
        compare(f"{BATCH_JOBS} batch jobs", interleaved(BATCH_ROUNDS, cases), at_most=1.25)
        for name, cluster in clusters.items():
            if cluster.setup.hooks:
                check_work_was_done(cluster)
                print(f"\nPeak resident memory: {name}")
                for hook, peak in peak_megabytes(cluster).items():
                    print(f"  {hook.key:<24}{peak:7.1f} MB, {verdict(peak, at_most=15)}")


if __name__ == "__main__":
    main()

"""Replays measured A100 workloads through the search of `--gpu-power-slowdown=5%`.

The sweep is `a100-clock-sweep/sweep.csv` in the folder that GPUPOWER_TRACES names.
cli/examples/saving_replay.rs has the model of noise and phases.
"""

import statistics
import subprocess
from collections import defaultdict

from rig.paths import built, traces

BOUND = 0.05
CONTROLLERS = {
    "Fixed": "a fixed 1,350 MHz",
    "Nvml": "the search",
    "Gpm": "the search, with GPM",
    "Oracle": "the oracle",
}
CASES = {"steady": "One hour of steady work", "phases": "With pauses and two changes of phase"}

# By workload: each seed's saving, slowdown and intervals to settle.
Runs = dict[str, list[list[float]]]


def describe(runs: Runs, is_search: bool) -> str:
    saved = [statistics.mean(run[0] for run in seeds) for seeds in runs.values()]
    added = [statistics.mean(run[1] for run in seeds) for seeds in runs.values()]
    every = [run for seeds in runs.values() for run in seeds]
    within, worst = sum(it <= BOUND for it in added), max(run[1] for run in every)
    without_one = [(sum(saved) - it) / (len(saved) - 1) for it in saved]
    line = (
        f"{statistics.mean(saved):>6.1%}{min(without_one):>10.1%} to {max(without_one):>5.1%}"
        f"{statistics.mean(added):>10.1%}{within:>7} of {len(added)}{worst:>8.1%}"
    )
    if not is_search:
        return line
    targets = {
        "13% saved": statistics.mean(saved) >= 0.13,
        "nine in ten": within >= 0.9 * len(added),
        "none over 10%": worst <= 0.1,
    }
    misses = ", ".join(name for name, is_met in targets.items() if not is_met)
    settled = statistics.median(run[2] for run in every)
    return f"{line}{settled:>11.0f}  {f'MISSES {misses}' if misses else 'meets'}"


def main() -> None:
    sweep = traces() / "a100-clock-sweep" / "sweep.csv"
    if not sweep.exists():
        print(f"Nothing was replayed: there is no {sweep}. Name its parent's folder in TRACES.")
        return
    output = subprocess.check_output([built("examples/saving_replay"), sweep], text=True)
    results: dict[tuple[str, str], Runs] = defaultdict(lambda: defaultdict(list))
    for line in output.splitlines():
        name, case, controller, *figures = line.split()
        results[case, controller][name].append([float(it) for it in figures])
    for case, title in CASES.items():
        print(f"\n{title}")
        print(f"{'':<24} saved  one workload out  slowdown  within 5%   worst  settled in")
        for controller, name in CONTROLLERS.items():
            print(f"  {name:<22}{describe(results[case, controller], 'search' in name)}")


if __name__ == "__main__":
    main()

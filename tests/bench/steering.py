"""Compares steering with the other policies of `gpupower simulate`, and times it.

The traces are the CSV files of github.com/microsoft/elasticflow-traces, or any others that
`simulate` reads: name their folder as the argument, or in GPUPOWER_TRACES.
"""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from rig.measure import verdict
from rig.paths import built, traces

GPUS = 512
BUDGETS = ("60%", "70%", "80%")
WINDOW = "2d"
LEAST_OF_FORESIGHT = 0.99
STEP_GPUS = 100_000
LONGEST_STEP_MS = 26
LONGEST_REPLAY_S = 30


def simulate(trace: Path, budget: str, *options: str) -> dict[str, Any]:
    options = ("--json", f"--trace={trace}", f"--gpus={GPUS}", f"--budget={budget}", *options)
    result = subprocess.run([built("gpupower"), "simulate", *options], capture_output=True)
    if result.returncode:
        sys.exit(result.stderr.decode())
    return dict(json.loads(result.stdout))


def find_traces(place: Path) -> list[Path]:
    """Takes one file, a folder of traces, or a folder that holds `microsoft-itp`."""
    if place.is_file():
        return [place]
    folder = place / "microsoft-itp" if (place / "microsoft-itp").is_dir() else place
    return sorted(path for path in folder.glob("*") if path.suffix in (".csv", ".json", ".txt"))


def compare(trace: Path, budget: str) -> None:
    report = simulate(trace, budget, "--saturate", "--window", WINDOW)
    for scenario in report["scenarios"]:
        work = {name: policy["work_done"] for name, policy in scenario["policies"].items()}
        steered, peak = work["steered"], scenario["policies"]["steered"]["peak_charge_w"]
        targets = {
            "99% of foresight": steered >= LEAST_OF_FORESIGHT * work["foresight"],
            "beating the fixed limits": steered > max(work["equal-cap"], work["fitted"]),
            "the budget": peak <= report["budget_w"],
        }
        misses = ", ".join(name for name, is_met in targets.items() if not is_met)
        gains = "".join(
            f"{steered / work[o] - 1:>+12.1%}" for o in ("equal-cap", "fitted", "fewer-gpus")
        )
        print(
            f"  {trace.stem:<8}{scenario['workload']:>6}{budget:>6}"
            f"{steered / work['foresight']:>14.2%}{gains}{peak / report['budget_w']:>13.1%}"
            f"  {f'MISSES {misses}' if misses else 'meets'}",
            flush=True,
        )


def time_steps() -> None:
    output = subprocess.check_output([built("examples/steering_step"), str(STEP_GPUS)], text=True)
    steps = [[float(word) for word in line.split()] for line in output.splitlines()]
    steps = [step for step in steps if step[2] > 0]
    print(f"\nOne step of the ledger for {STEP_GPUS:,} GPUs: median (range) of {len(steps)}")
    for column, name in enumerate(["telemetry to caps", "and on to grants"]):
        times_ms = [step[column] * 1e3 for step in steps]
        median, spread = statistics.median(times_ms), f"{min(times_ms):.1f}-{max(times_ms):.1f}"
        print(f"  {name:<20}{median:5.1f} ms ({spread}), {verdict(median, LONGEST_STEP_MS)}")
    print("  Granting visits every GPU, after any change to the ledger. Storing is not timed.")


def time_replays(trace: Path) -> None:
    print(f"\nAll six policies, quiet and busy, on {trace.name}, {GPUS} GPUs and a budget of 70%")
    for name, options in [
        ("as submitted", []),
        ("full for 60 days", ["--saturate", "--window=60d"]),
    ]:
        started = time.perf_counter()
        days = simulate(trace, "70%", *options)["policies"]["steered"]["length_s"] / 86_400
        seconds = time.perf_counter() - started
        print(
            f"  {name:<18}{days:.0f} days in {seconds:.1f} s, {verdict(seconds, LONGEST_REPLAY_S)}"
        )


def main() -> None:
    time_steps()
    place = Path(sys.argv[1]) if sys.argv[1:] else traces()
    found = find_traces(place)
    if not found:
        print(f"\nNo policies were compared: {place} has no traces. Name their folder in TRACES.")
        return
    print(f"\nThe work of steered, in a model of {GPUS} GPUs that are kept full for {WINDOW}")
    print(
        f"  {'':<14}{'budget':>6}{'of foresight':>14}{'equal-cap':>12}{'fitted':>12}"
        f"{'fewer-gpus':>12}{'peak limits':>13}"
    )
    for trace in found:
        for budget in BUDGETS:
            compare(trace, budget)
    largest = max(found, key=lambda trace: trace.stat().st_size)
    print("  Steering learns of a new phase a step late and gives watts up slowly. Both cost more")
    print("  where phases are short, or where jobs are so busy that no watt is spare.")
    time_replays(largest)
    print("  A cluster that is always full needs a fit in nearly every one of a million steps.")


if __name__ == "__main__":
    main()

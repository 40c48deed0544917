"""Times `gpupower fit` beside one HiGHS linear program of the same case.

The program only maximises the priority-weighted watts, which is less than the fit does: it has no
notion of groups or fairness. Its time is the solver call alone, without building the matrix.
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse
from scipy.optimize import linprog

from rig.measure import interleaved
from rig.paths import built

Case = dict[str, list[dict[str, Any]]]

GPUS_PER_NODE = 8
NODES_PER_RACK = 4
RACKS_PER_ROW = 16
ROWS_PER_HALL = 10
LEAST_SPEEDUP = 50
MOST_GROWTH = 15
ROUNDS = 5
FITS_PER_ROUND = 4


def make_case(
    gpu_count: int, job_sizes: tuple[int, ...] = (1, 2, 4, 8, 8, 16, 32, 64, 256)
) -> Case:
    """A site of halls, rows and racks, too small for its jobs' targets."""
    rng = random.Random(1)
    node_count = gpu_count // GPUS_PER_NODE
    nodes = [
        {"name": f"n{n}", "base_w": 1500, "parents": [f"rack{n // NODES_PER_RACK}"]}
        for n in range(node_count)
    ]
    domains = [{"name": "site", "limit_w": node_count * 6300, "parents": []}]
    per_row = NODES_PER_RACK * RACKS_PER_ROW
    per_hall = per_row * ROWS_PER_HALL
    for kind, size, parent, parent_size, watts, efficiency in [
        ("hall", per_hall, "site", 0, 6300, 0.98),
        ("row", per_row, "hall", per_hall, 6300, 1.0),
        ("rack", NODES_PER_RACK, "row", per_row, 6200, 0.95),
    ]:
        domains += [
            {
                "name": f"{kind}{first // size}",
                "limit_w": round(size * watts * rng.uniform(0.9, 1.1)),
                "efficiency": efficiency,
                "parents": [f"{parent}{first // parent_size}" if parent_size else parent],
            }
            for first in range(0, node_count, size)
        ]
    gpus: list[dict[str, Any]] = []
    while len(gpus) < gpu_count:
        size = rng.choice(job_sizes)
        job = {
            "group": f"job{len(gpus)}",
            "priority": rng.randrange(4),
            "floor_w": 350,
            "target_w": rng.choice([595, 700, 700]),
        }
        last = min(len(gpus) + size, gpu_count)
        gpus += [{"node": f"n{gpu // GPUS_PER_NODE}", **job} for gpu in range(len(gpus), last)]
    return {"domains": domains, "nodes": nodes, "gpus": gpus}


def shuffled(gpu_count: int) -> Case:
    case = make_case(gpu_count)
    for items in case.values():
        random.Random(2).shuffle(items)
    return case


def on_shelves(gpu_count: int) -> Case:
    """Every node draws from all four shelves of its rack."""
    case = make_case(gpu_count)
    for rack in [domain for domain in case["domains"] if domain["name"].startswith("rack")]:
        shelf = {"limit_w": rack["limit_w"] // 4, "parents": [rack["name"]]}
        case["domains"] += [{"name": f"{rack['name']}-{n}", **shelf} for n in range(4)]
    for node in case["nodes"]:
        node["parents"] = [f"{node['parents'][0]}-{n}" for n in range(4)]
    return case


SHAPES: dict[str, Callable[[int], Case]] = {
    "jobs of 1 to 256 GPUs": make_case,
    "the same, shuffled": shuffled,
    "the same, on shelves": on_shelves,
    "one job per GPU": partial(make_case, job_sizes=(1,)),
}


def constraints(case: Case) -> tuple[sparse.csr_array, np.ndarray]:
    """The matrix and the bounds that every set of caps must satisfy."""
    domains = {domain["name"]: (row, domain) for row, domain in enumerate(case["domains"])}
    entries: list[tuple[float, int, int]] = []

    def pass_up(parents: list[str], watts: float, column: int) -> None:
        for parent in parents:
            row, domain = domains[parent]
            share = watts / len(parents)
            entries.append((share, row, column))
            pass_up(domain["parents"], share / domain.get("efficiency", 1.0), column)

    for column, node in enumerate(case["nodes"]):
        pass_up(node["parents"], 1.0, column)
    weights, rows, columns = zip(*entries, strict=True)
    by_node = sparse.csc_array((weights, (rows, columns)))
    limits = np.array([domain["limit_w"] for domain in case["domains"]])
    room = limits - by_node @ np.array([node["base_w"] for node in case["nodes"]])
    column_of = {node["name"]: column for column, node in enumerate(case["nodes"])}
    return by_node[:, [column_of[gpu["node"]] for gpu in case["gpus"]]].tocsr(), room


def lp_timer(case: Case) -> Callable[[], float]:
    matrix, room = constraints(case)
    costs = np.array([gpu["priority"] - 4.0 for gpu in case["gpus"]])
    bounds = np.array([(gpu["floor_w"], gpu["target_w"]) for gpu in case["gpus"]])

    def seconds() -> float:
        started = time.perf_counter()
        # linprog takes sparse matrices, but its type stubs do not say so.
        result = linprog(costs, matrix, room, bounds=bounds, method="highs")  # type: ignore[call-overload]
        if not result.success:
            sys.exit(f"HiGHS failed: {result.message}")
        return time.perf_counter() - started

    return seconds


def fit_timer(case: Case, file: Path) -> Callable[[], float]:
    """Times fresh processes by their `solve_us`, once the caps have passed the LP's matrix."""
    file.write_text(json.dumps(case))

    def answer() -> dict[str, Any]:
        return dict(json.loads(subprocess.check_output([built("gpupower"), "fit", "--json", file])))

    matrix, room = constraints(case)
    if np.any(matrix @ np.array(answer()["caps_w"]) > room + 1e-4):
        sys.exit("the caps break a limit")
    return lambda: min(float(answer()["solve_us"]) for _ in range(FITS_PER_ROUND)) / 1e6


def main() -> None:
    print(f"\nOne fit of 100,000 GPUs: best of {ROUNDS} rounds")
    print(f"  {'':<24}{'fit':>10}{'HiGHS':>10}{'speed-up':>10}{'of 10,000':>11}{'growth':>8}")
    for name, shape in SHAPES.items():
        with tempfile.TemporaryDirectory() as folder:
            case = shape(100_000)
            timers = {
                "fit": fit_timer(case, Path(folder, "whole.json")),
                "tenth": fit_timer(shape(10_000), Path(folder, "tenth.json")),
                "lp": lp_timer(case),
            }
            fit, tenth, lp = map(min, interleaved(ROUNDS, timers).values())
        met = lp / fit >= LEAST_SPEEDUP and fit / tenth <= MOST_GROWTH
        print(
            f"  {name:<24}{fit * 1e3:>7.1f} ms{lp * 1e3:>7.0f} ms{lp / fit:>9.0f}x"
            f"{tenth * 1e3:>8.2f} ms{fit / tenth:>7.1f}x  {'meets' if met else 'MISSES'}"
            f" the targets of {LEAST_SPEEDUP}x and {MOST_GROWTH}x",
            flush=True,
        )


if __name__ == "__main__":
    main()

"""What a release stored, kept in tests/stored/ for every later release to open.

Before a format changes, `PYTHONPATH=tests python -m rig.stored NAME` keeps this build's files too.
"""

import json
import shutil
import signal
import sqlite3
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

from rig.budget import Budget, budget_setup
from rig.cluster import Cluster
from rig.jobs import srun
from rig.paths import REPOSITORY
from rig.setup import Setup

STORED = REPOSITORY / "tests/stored"
DATABASE = "gpupowerd.db"
CHANGES = [
    "pool create research --budget 2kW --allow-profiles max-q",
    "pool bindings add research physics",
    "rg create --resource-group lab --external-id 1 --policy-bundle MaxQ",
    "assign --resource-group lab --node n2",
    "domain set rack --limit 3000W",
    "set -n n2:1 --cap 700",
]
VIEWS = ["job 1 --timeline", "pool show research", "rg list", "domain list", "events"]


def narrowed(now: object, then: object) -> object:
    """`now` without the keys and the last entries that were added since."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: narrowed(now[key], then[key]) for key in then if key in now}
    if isinstance(now, list) and isinstance(then, list):
        return [narrowed(*pair) for pair in zip(now, then, strict=False)]
    return now


def site() -> dict[str, Any]:
    setup = budget_setup()
    setup["gpupower_toml"] += '\n[history]\nretention = "36500d"\n[energy]\nprice_per_kwh = 0.25'
    return setup


def capture(folder: Path) -> None:
    """Job 1 is in the database. Job 2 ran while the server was down, and is only on n1."""
    with Cluster(Setup(**site())) as cluster:
        Budget(cluster)
        srun(cluster, "--nodelist=n1", "--gpus=1", "--gpu-power-profile=max-q")
        for change in CHANGES:
            cluster.gpupower(*change.split())
        shown = {view: cluster.gpupower(*view.split()) for view in VIEWS}
        cluster.server.stop(signal.SIGTERM)
        srun(cluster, "--nodelist=n1", "--gpus=1", "--gpu-power-profile=llm-training")
        cluster.agents["n1"].stop()
        ignored = shutil.ignore_patterns(
            "*.sock", "launcher.json", "lock", "pruned", "told", "*.new"
        )
        shutil.copytree(cluster.state / "n1", folder / "n1", ignore=ignored)
        with closing(sqlite3.connect(cluster.state / DATABASE)) as database:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            lines = [*database.iterdump(), f"PRAGMA user_version = {version};\n"]
    (folder / "gpupowerd.sql").write_text("\n".join(lines))
    (folder / "shown.json").write_text(json.dumps(shown, indent=1) + "\n")


def put_in_place(folder: Path, cluster: Cluster) -> None:
    """Replaces the cluster's state. Call it while no part of gpupower runs."""
    shutil.rmtree(cluster.state)
    shutil.copytree(folder / "n1", cluster.state / "n1", copy_function=shutil.copyfile)
    (cluster.state / "n1").chmod(0o755)
    with closing(sqlite3.connect(cluster.state / DATABASE)) as database:
        database.executescript((folder / "gpupowerd.sql").read_text())


if __name__ == "__main__":
    capture(STORED / sys.argv[1])

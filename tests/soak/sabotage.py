"""Shows that the simulation's checks can fail: breaks a copy in many ways, and sees each caught."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

REPOSITORY = Path(__file__).resolve().parents[2]
WORK = REPOSITORY / "target/sabotage"
CRATES = ["libpower", "crates/ledger"]
LEDGER = "crates/ledger/src"
SEEDS = 60


class Sabotage(NamedTuple):
    what: str
    file: str
    sound: str
    broken: str
    # Part of the message of the check that must fail.
    check: str


SABOTAGES = [
    Sabotage(
        "a GPU counts as lowered once it has been told to come down",
        f"{LEDGER}/gate.rs",
        "node_loads(cluster, |slot| self.of(slot).charge)",
        "node_loads(cluster, |slot| self.of(slot).level(&cluster.nodes[slot]))",
        "rule 1: raising",
    ),
    Sabotage(
        "an engineer gets a node before there is room",
        f"{LEDGER}/handover.rs",
        "ledger.gate.charge_in_full(&ledger.cluster, &waiting)",
        "Vec::from_iter(waiting)",
        "rule 1: raising",
    ),
    Sabotage(
        "a silent node's reboot is not charged",
        f"{LEDGER}/observations/node_power.rs",
        "ledger.gate.charge_for_reboot(node);",
        "",
        "rule 1: a rebooted node",
    ),
    Sabotage(
        "an admin's change is not flushed",
        f"{LEDGER}/lib.rs",
        "self.unsaved.require_fsync();",
        "",
        "rule 7: an acknowledged change",
    ),
    Sabotage(
        "any topology is taken",
        f"{LEDGER}/commands/topology.rs",
        "if reload != Reload::Forced {",
        "if false {",
        "rule 8:",
    ),
    Sabotage(
        "a new cut erases the others",
        f"{LEDGER}/commands/cuts.rs",
        "let id = cuts.add(cut);",
        "cuts.remove(&site.cut_views(now)); let id = cuts.add(cut);",
        "rule 8:",
    ),
    Sabotage(
        "silences do not follow a step of the clock",
        f"{LEDGER}/clock.rs",
        "ledger.cluster.nodes.follow_step(step);",
        "",
        "rule 9: a silent node",
    ),
    Sabotage(
        "operations do not follow a step of the clock",
        f"{LEDGER}/clock.rs",
        "ledger.operations.follow_step(step);",
        "",
        "an operation has outlasted",
    ),
    Sabotage(
        "floors go to whoever came first",
        f"{LEDGER}/plan/solve.rs",
        "floor_rank: 2 * priority + u64::from(!is_admitted)",
        "floor_rank: u64::from(!is_admitted)",
        "a GPU rests beneath its floor, for less important",
    ),
    Sabotage(
        "priorities do not count above the floors",
        f"{LEDGER}/plan/solve.rs",
        " rank: 2 * priority + ",
        " rank: ",
        "a GPU rests beneath its target, for less important",
    ),
    Sabotage(
        "a suspended job keeps its watts",
        f"{LEDGER}/plan/demand.rs",
        "demand.target = demand.floor;",
        "",
        "a GPU rests above its target",
    ),
    Sabotage(
        "a large site answers a hook before the fit",
        f"{LEDGER}/reports/mod.rs",
        "ledger.unsaved.require_fit(now);",
        "",
        "a job without an agent",
    ),
]


def copy_sources(tree: Path) -> None:
    shutil.rmtree(tree, ignore_errors=True)
    for crate in CRATES:
        shutil.copytree(REPOSITORY / crate, tree / crate)
    shutil.copy(REPOSITORY / "Cargo.lock", tree)
    manifest = (REPOSITORY / "Cargo.toml").read_text()
    alone = re.sub(r"members = \[[^]]*\]", f"members = {CRATES}", manifest)
    (tree / "Cargo.toml").write_text(alone)


def is_caught(tree: Path, sabotage: Sabotage) -> bool:
    file = tree / sabotage.file
    source = file.read_text()
    if source.count(sabotage.sound) != 1:
        print(f"{sabotage.file} no longer has `{sabotage.sound}` once; adapt {__file__}")
        return False
    file.write_text(source.replace(sabotage.sound, sabotage.broken))
    test = ["cargo", "test", "--test=disorder", "--", "--nocapture", "in_any_disorder"]
    env = {"CARGO_TARGET_DIR": str(WORK), "SEEDS": f"0..{SEEDS}", "RUST_BACKTRACE": "0"}
    result = subprocess.run(
        test, cwd=tree, env=os.environ | env, capture_output=True, text=True, check=False
    )
    file.write_text(source)
    caught = sum(sabotage.check in line for line in result.stderr.splitlines())
    print(f"Where {sabotage.what}, {caught} of {SEEDS} seeds fail with `{sabotage.check}`.")
    if not caught:
        print(result.stderr[-2000:], "The sabotage was NOT caught.", sep="\n")
    return caught > 0


def main() -> int:
    tree = WORK / "tree"
    copy_sources(tree)
    missed = [sabotage for sabotage in SABOTAGES if not is_caught(tree, sabotage)]
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())

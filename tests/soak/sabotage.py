"""Shows that the simulation can fail: breaks lower-before-raise in a copy, and sees it caught."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
WORK = REPOSITORY / "target/sabotage"
CRATES = ["libpower", "crates/ledger"]
# The gate on raises then takes a GPU for lowered as soon as it has been told to come down.
FILE = "crates/ledger/src/gate.rs"
SOUND = "|slot| self.of(slot).charge"
BROKEN = "|slot| self.of(slot).level(&cluster.nodes[slot])"


def copy_sources(tree: Path) -> None:
    shutil.rmtree(tree, ignore_errors=True)
    for crate in CRATES:
        shutil.copytree(REPOSITORY / crate, tree / crate)
    shutil.copy(REPOSITORY / "Cargo.lock", tree)
    manifest = (REPOSITORY / "Cargo.toml").read_text()
    alone = re.sub(r"^members = \[[^]]*\]", f"members = {CRATES}", manifest, flags=re.MULTILINE)
    (tree / "Cargo.toml").write_text(alone)


def main() -> int:
    tree = WORK / "tree"
    copy_sources(tree)
    source = (tree / FILE).read_text()
    if source.count(SOUND) != 1:
        print(f"{FILE} no longer has `{SOUND}` once; adapt {__file__}", file=sys.stderr)
        return 1
    (tree / FILE).write_text(source.replace(SOUND, BROKEN))

    test = ["cargo", "test", "--test=disorder", "--", "--nocapture", "in_any_disorder"]
    env = {**os.environ, "CARGO_TARGET_DIR": str(WORK), "SEEDS": "0..20", "RUST_BACKTRACE": "0"}
    result = subprocess.run(test, cwd=tree, env=env, capture_output=True, text=True, check=False)
    caught = re.findall(r"^rule 1: raising .*", result.stderr, re.MULTILINE)
    if result.returncode == 0 or not caught:
        print(result.stdout, result.stderr, "The sabotage was NOT caught.", sep="\n")
        return 1
    print(f"With lower-before-raise broken, {len(caught)} of 20 seeds break rule 1. The first:")
    print(f"  {caught[0]}")
    return 0


if __name__ == "__main__":
    sys.exit(main())

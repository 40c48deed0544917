"""Where the rig finds what it runs."""

import os
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
EXAMPLES = REPOSITORY / "slurm-conf-examples"
BINARIES = Path(os.environ.get("GPUPOWER_BINARIES", REPOSITORY / "target/debug")).resolve()
# `make bench` builds release 0.1.0 there.
FIRST_RELEASE = REPOSITORY / "target/0.1.0/target/release"
SLURM_ROOT = Path(os.environ.get("GPUPOWER_SLURM_ROOT", "/")).resolve()


def built(name: str, folder: Path = BINARIES) -> Path:
    path = folder / name
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing: run `cargo build --workspace`")
    return path


def traces() -> Path:
    """The public traces for the benchmarks, whose sources docs/performance.md names."""
    return Path(os.environ.get("GPUPOWER_TRACES") or "../shared/data/traces")

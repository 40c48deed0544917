"""`gpupower gres check` on 10,000 nodes, beside Slurm's own `slurmd -G` on the same files.

slurmd only parses the files and merges them for one node; the check does so for all of them.
"""

import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

from rig.measure import interleaved, verdict
from rig.paths import built

NODES = 10_000
ROUNDS = 5
TARGET_S = 1
HEAD = """ClusterName=big
SlurmctldHost=localhost
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
GresTypes=gpu
NodeName=DEFAULT Sockets=2 CoresPerSocket=56 ThreadsPerCore=2 RealMemory=2000000
"""


def write_site(folder: Path, lists: list[str], lines_each: int, kind: str) -> None:
    """Eight GPUs a node, in `lines_each` gres.conf lines for each hostlist."""
    size = 8 // lines_each
    nodes = "".join(f"NodeName={names} Gres=gpu:h100:8\n" for names in lists)
    (folder / "slurm.conf").write_text(HEAD + nodes)
    (folder / "gres.conf").write_text(
        "".join(
            f"NodeName={names} Name=gpu Type={kind} Cores=0-55 "
            f"File={folder}/nvidia[{first}-{first + size - 1}]\n"
            for names in lists
            for first in range(0, 8, size)
        )
    )


def write_evidence(folder: Path, names: list[str]) -> None:
    for minor in range(8):
        (folder / f"nvidia{minor}").symlink_to("/dev/null")
    (folder / "nodes.txt").write_text(
        "".join(
            f"NodeName={name} Arch=x86_64 CoresPerSocket=56\n"
            "   CPUAlloc=16 CPUEfctv=224 CPUTot=224 CPULoad=15.20\n"
            "   Gres=gpu:h100:8(S:0)\n   GresUsed=gpu:h100:2(IDX:0-1)\n"
            f"   NodeAddr={name} NodeHostName={name} Version=24.11.5\n"
            "   State=MIXED ThreadsPerCore=2 TmpDisk=0 Weight=1 Owner=N/A MCS_label=N/A\n"
            "   CfgTRES=cpu=224,mem=2000000M,gres/gpu=8\n   AllocTRES=cpu=16,gres/gpu=2\n\n"
            for name in names
        )
    )


def seconds(argv: list[str], folder: Path, status: int) -> float:
    env = {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": "/usr/sbin:/usr/bin"}
    start = time.perf_counter()
    result = subprocess.run(argv, cwd=folder, env=env, capture_output=True, check=False)
    elapsed = time.perf_counter() - start
    assert result.returncode == status, result.stdout + result.stderr
    return elapsed


def main() -> None:
    print(__doc__)
    names = [f"gpu{number:05}" for number in range(NODES)]
    check = [str(built("gpupower")), "gres", "check", "--slurm-conf=slurm.conf"]
    check.append("--scontrol-nodes=nodes.txt")
    layouts = {
        "one hostlist": ([f"gpu[00000-{NODES - 1:05}]"], 1, "h100"),
        "a line a node": (names, 1, "h100"),
        "a line a node, each at fault": (names, 1, "H100"),
        "a line a GPU": (names, 8, "h100"),
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_evidence(folder, names)
        for title, (lists, lines_each, kind) in layouts.items():
            write_site(folder, lists, lines_each, kind)
            cases = {
                "slurmd": partial(seconds, ["slurmd", "-G", "-N", names[-1]], folder, 0),
                "check": partial(seconds, check, folder, int(kind != "h100")),
            }
            samples = interleaved(ROUNDS, cases)
            slurmd, ours = (sorted(samples[case])[ROUNDS // 2] for case in cases)
            print(
                f"{title:<30}{ours:6.3f} s, {verdict(ours, TARGET_S)} s; "
                f"{ours / slurmd:.2f}x slurmd's {slurmd:.3f} s (medians of {ROUNDS})",
                flush=True,
            )


if __name__ == "__main__":
    main()

"""Gives a cluster's Slurm cgroups of its own, beneath those of this process.

They are of v2 where the machine has only that. Slurm refuses v2 beside v1.
"""

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from rig.sandbox_init import CGROUP_LINK
from rig.waiting import wait_until

V1_CONTROLLERS = ("devices", "freezer")
# /proc/PID/cgroup names no controller for v2.
UNIFIED = ""
# Reserved for local use, so no driver is behind it: opening gives ENXIO, or EPERM where denied.
DEVICE_MAJOR = 60
SLURM_CONF = "ProctrackType=proctrack/cgroup\nTaskPlugin=task/cgroup"


def _own_cgroups() -> dict[str, Path]:
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    return {name: Path(f"/sys/fs/cgroup/{name}{path}") for _, name, path in lines}


def version() -> int:
    return 2 if list(_own_cgroups()) == [UNIFIED] else 1


def obstacle() -> str | None:
    """Why this machine cannot constrain a private cluster's devices."""
    own = _own_cgroups()
    for name in V1_CONTROLLERS if version() == 1 else [UNIFIED]:
        if name not in own or not os.access(own[name], os.W_OK):
            return f"this machine has no writable {name or 'unified'} cgroup hierarchy"
    return None


def make_device(path: Path, minor: int) -> None:
    os.mknod(path, stat.S_IFCHR, os.makedev(DEVICE_MAJOR, minor))
    path.chmod(0o666)


def cgroup_conf(folder: Path) -> str:
    if version() == 2:
        return "CgroupPlugin=cgroup/v2\nIgnoreSystemd=yes\nConstrainDevices=yes\n"
    return f"CgroupPlugin=cgroup/v1\nCgroupMountpoint={folder}/cgroup\nConstrainDevices=yes\n"


def private_hierarchies(folder: Path, nodes: Sequence[str]) -> AbstractContextManager[None]:
    return _private_v2(folder) if version() == 2 else _private_v1(folder, nodes)


@contextmanager
def _private_v2(folder: Path) -> Iterator[None]:
    """Slurm works in system.slice at the root, so the sandbox takes a new cgroup for its root."""
    cgroup = _own_cgroups()[UNIFIED] / folder.name
    (cgroup / "system.slice").mkdir(parents=True)
    try:
        (folder / CGROUP_LINK).symlink_to(cgroup)
        yield
    finally:
        _remove(cgroup)


@contextmanager
def _private_v1(folder: Path, nodes: Sequence[str]) -> Iterator[None]:
    """Slurm takes a folder for a hierarchy's root only if it has a release_agent, which no
    cgroup beneath the root has. So it gets a plain folder, with links into a new cgroup."""
    with ExitStack() as cleanup:
        for name in V1_CONTROLLERS:
            cgroup = _own_cgroups()[name] / folder.name
            cgroup.mkdir()
            cleanup.callback(_remove, cgroup)
            for child in ("slurm", *(f"slurm_{node}" for node in nodes)):
                (cgroup / child).mkdir()
            root = folder / "cgroup" / name
            root.mkdir(parents=True)
            (root / "release_agent").write_text("\n")
            for entry in cgroup.iterdir():
                (root / entry.name).symlink_to(entry)
        yield


def _remove(cgroup: Path) -> None:
    for child in filter(Path.is_dir, cgroup.iterdir()):
        _remove(child)
    wait_until(lambda: not (cgroup / "cgroup.procs").read_text(), f"{cgroup} to empty")
    cgroup.rmdir()

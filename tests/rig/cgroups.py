"""Gives a cluster's Slurm cgroups of its own, beneath those of this process."""

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rig.waiting import wait_until

CONTROLLERS = ("devices", "freezer")
# Reserved for local use, so no driver is behind it: opening gives ENXIO, or EPERM where denied.
DEVICE_MAJOR = 60
SLURM_CONF = "ProctrackType=proctrack/cgroup\nTaskPlugin=task/cgroup"


def _own_cgroups() -> dict[str, Path]:
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    return {name: Path(f"/sys/fs/cgroup/{name}{path}") for _, name, path in lines}


def obstacle() -> str | None:
    """Why this machine cannot constrain a private cluster's devices."""
    own = _own_cgroups()
    for name in CONTROLLERS:
        if name not in own or not os.access(own[name], os.W_OK):
            return f"this machine has no writable cgroup v1 {name} hierarchy"
    return None


def make_device(path: Path, minor: int) -> None:
    os.mknod(path, stat.S_IFCHR, os.makedev(DEVICE_MAJOR, minor))
    path.chmod(0o666)


def cgroup_conf(folder: Path) -> str:
    return f"CgroupPlugin=cgroup/v1\nCgroupMountpoint={folder}/cgroup\nConstrainDevices=yes\n"


@contextmanager
def private_hierarchies(folder: Path, nodes: Sequence[str]) -> Iterator[None]:
    """Slurm takes a folder for a hierarchy's root only if it has a release_agent, which no
    cgroup beneath the root has. So it gets a plain folder, with links into a new cgroup."""
    with ExitStack() as cleanup:
        for name in CONTROLLERS:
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
    wait_until(lambda: not (cgroup / "tasks").read_text(), f"{cgroup} to empty")
    cgroup.rmdir()

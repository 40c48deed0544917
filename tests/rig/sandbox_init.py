"""Process 1 of a sandbox: makes its mounts and network, then lives until its input closes.

Usage: sandbox_init.py ROOT FOLDER. FOLDER/etc is laid over /etc, FOLDER/var-lib over /var/lib, and
FOLDER/dev becomes /dev.
The cgroup behind FOLDER/cgroup-root, if there is one, becomes /sys/fs/cgroup.
"""

import ctypes
import fcntl
import os
import signal
import socket
import struct
import sys
from pathlib import Path

CLONE_NEWCGROUP = 0x2000000
MNT_DETACH = 2
MS_BIND_RECURSIVE = 0x5000
SIOCSIFFLAGS = 0x8914
SIOCSIFADDR = 0x8916
IFF_UP = 1
REAL_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
CGROUP_LINK = "cgroup-root"
# Processes start beneath the root, as under systemd: it could not otherwise pass controllers on.
FIRST_CGROUP = "init.scope"

libc = ctypes.CDLL(None, use_errno=True)


def mount(source: Path | str, target: Path, kind: str = "", options: str = "") -> None:
    """Mounts a new file system of that kind, or else binds the source."""
    flags = 0 if kind else MS_BIND_RECURSIVE
    if libc.mount(os.fsencode(source), bytes(target), kind.encode(), flags, options.encode()):
        raise OSError(ctypes.get_errno(), f"cannot mount {source} on {target}")


def inside(root: Path, path: Path) -> Path:
    return root / path.relative_to("/")


def lay_over(root: Path, name: str, own: Path) -> None:
    """Links in whatever `own` lacks, because the real folder must not gain even a mount point."""
    real = Path(f"/run/real-{own.name}")
    inside(root, real).mkdir()
    mount(root / name, inside(root, real))
    for entry in (root / name).iterdir():
        if not (own / entry.name).exists():
            target = entry.readlink() if entry.is_symlink() else real / entry.name
            (own / entry.name).symlink_to(target)
    mount(own, root / name)


def mount_dev(root: Path, dev: Path) -> None:
    for name in REAL_DEVICES:
        (dev / name).touch()
        mount(Path("/dev", name), dev / name)
    for name, kind, options in (("pts", "devpts", "ptmxmode=666"), ("shm", "tmpfs", "")):
        (dev / name).mkdir()
        mount(kind, dev / name, kind, options)
    links = {"ptmx": "pts/ptmx", "fd": "/proc/self/fd"}
    for name, target in {**links, "stdin": "fd/0", "stdout": "fd/1", "stderr": "fd/2"}.items():
        (dev / name).symlink_to(target)
    mount(dev, root / "dev")


def join_cgroup(cgroup: Path) -> None:
    (cgroup / "cgroup.procs").write_bytes(b"0")


def mount_cgroups(root: Path, cgroup: Path) -> None:
    """Not left to unshare(1), whose own process Slurm would find there and take for a stranger."""
    join_cgroup(cgroup)
    mounted = root / "sys/fs/cgroup"
    if libc.unshare(CLONE_NEWCGROUP) or libc.umount2(bytes(mounted), MNT_DETACH):
        raise OSError(ctypes.get_errno(), f"cannot make {cgroup} the root cgroup")
    mount("cgroup2", mounted, "cgroup2")
    (mounted / FIRST_CGROUP).mkdir()
    join_cgroup(mounted / FIRST_CGROUP)


def add_address(label: str, address: str) -> None:
    request = struct.pack("16sH2x4s16x", label.encode(), socket.AF_INET, socket.inet_aton(address))
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SIOCSIFADDR, request)


def start_loopback() -> None:
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    # Slurm resolves with AI_ADDRCONFIG, for which 127.0.0.1 does not count as having IPv4.
    add_address("lo:1", "127.0.0.2")


def main(root: Path, folder: Path) -> None:
    outer_pid = Path("/proc/self").readlink()
    mount("tmpfs", root / "run", "tmpfs", "mode=755")
    (root / "run/munge").mkdir()
    lay_over(root, "etc", folder / "etc")
    lay_over(root, "var/lib", folder / "var-lib")
    mount_dev(root, folder / "dev")
    mount("proc", root / "proc", "proc")
    if root != Path("/"):
        mount("/sys", root / "sys")
        mount("tmpfs", root / "tmp", "tmpfs")
        inside(root, folder).mkdir(parents=True)
        mount(folder, inside(root, folder))
    if (folder / CGROUP_LINK).exists():
        mount_cgroups(root, folder / CGROUP_LINK)
    if root != Path("/"):
        os.chroot(root)
    socket.sethostname((folder / "etc/hostname").read_text().strip())
    start_loopback()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps orphans.
    print(outer_pid, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))

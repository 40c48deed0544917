"""Private PID, mount, network and host name namespaces, and the processes in them.

Closing a sandbox, or the death of its owner, ends everything inside and nothing else.
"""

import ctypes
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import IO

from rig.sandbox_init import CGROUP_LINK, FIRST_CGROUP, join_cgroup

HOST_NAME = "ctl"
USERS = {"root": 0, "slurm": 64030, "alice": 2001, "bob": 2002}
NAMESPACES = ("--mount", "--net", "--uts", "--ipc")

Process = subprocess.Popen[str]
Stream = IO[str] | int

_libc = ctypes.CDLL(None, use_errno=True)


def _set_namespace(file: IO[bytes]) -> None:
    if _libc.setns(file.fileno(), 0):
        raise OSError(ctypes.get_errno(), f"cannot enter {file.name}")


def _write_identity(etc: Path, aliases: Sequence[str]) -> None:
    files = {
        "hostname": HOST_NAME,
        "hosts": " ".join(["127.0.0.1", HOST_NAME, "localhost", *aliases]),
        "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files",
        "passwd": "\n".join(f"{name}:*:{uid}:{uid}::/:/bin/sh" for name, uid in USERS.items()),
        "group": "\n".join(f"{name}:x:{uid}:" for name, uid in USERS.items()),
    }
    for name, text in files.items():
        (etc / name).write_text(text + "\n")


class Sandbox:
    """Runs programs of `root`. `folder` has the same path inside, and holds `etc` and `dev`.

    If it also holds CGROUP_LINK, the v2 cgroup behind that is the root of those inside.
    """

    def __init__(self, root: Path, folder: Path, host_aliases: Sequence[str]) -> None:
        if os.geteuid() != 0:
            raise PermissionError("the private cluster needs root: `make test` uses sudo for it")
        _write_identity(folder / "etc", host_aliases)
        init = [sys.executable, "-IS", str(Path(__file__).with_name("sandbox_init.py"))]
        self._processes: list[Process] = []
        self._namespaces = [*NAMESPACES]
        self._join_cgroup: Callable[[], None] | None = None
        if (cgroup := folder / CGROUP_LINK).exists():
            self._namespaces.append("--cgroup")
            self._join_cgroup = partial(join_cgroup, cgroup / FIRST_CGROUP)
        self._init = subprocess.Popen(
            ["unshare", *NAMESPACES, "--pid", "--fork", "--kill-child", *init, root, folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        assert self._init.stdout
        self._pid = self._init.stdout.readline().strip()
        if not self._pid:
            self._init.communicate()
            raise RuntimeError("cannot make the cluster's namespaces; the cause is printed above")

    def spawn(
        self,
        argv: Sequence[str | Path],
        *,
        user: str,
        env: Mapping[str, str],
        cwd: Path,
        stdin: Stream = subprocess.DEVNULL,
        stdout: Stream = subprocess.PIPE,
        stderr: Stream = subprocess.PIPE,
    ) -> Process:
        """Starts a program with exactly this environment. Signals reach it, not a go-between."""
        uid = USERS[user]
        enter = ["/usr/bin/nsenter", f"--target={self._pid}", *self._namespaces, "--root"]
        become = [f"--setuid={uid}", f"--setgid={uid}", "/usr/bin/env", f"--chdir={cwd}"]
        with self._entered("pid"):
            process = subprocess.Popen(
                [*enter, *become, *argv],
                preexec_fn=self._join_cgroup,
                env=env,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                text=True,
                errors="replace",
                start_new_session=True,
            )
        self._processes = [*(it for it in self._processes if it.returncode is None), process]
        return process

    def network(self) -> AbstractContextManager[None]:
        """Sockets that this thread makes meanwhile are on the sandbox's loopback."""
        return self._entered("net")

    def path(self, inside: str) -> Path:
        """How to reach a path of the sandbox from outside."""
        return Path(f"/proc/{self._pid}/root{inside}")

    def listens(self, port: int) -> bool:
        # Slurm would log a connection that sends nothing as an error.
        return f":{port:04X} 00000000:0000 0A" in self.path("/proc/1/net/tcp").read_text()

    def close(self) -> None:
        # The namespace goes only once those of its processes that are our children are reaped.
        for process in self._processes:
            process.kill()
            with process:
                pass
        self._init.communicate()

    @contextmanager
    def _entered(self, kind: str) -> Iterator[None]:
        with (
            Path(f"/proc/thread-self/ns/{kind}").open("rb") as ours,
            Path(f"/proc/{self._pid}/ns/{kind}").open("rb") as theirs,
        ):
            _set_namespace(theirs)
            try:
                yield
            finally:
                _set_namespace(ours)

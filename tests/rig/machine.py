"""Whole Debian systems, booted with systemd in containers that share only a private loopback."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rig.waiting import TIMEOUT_S, wait_until


@contextmanager
def private_network() -> Iterator[Path]:
    # Slurm resolves with AI_ADDRCONFIG, for which 127.0.0.1 does not count as having IPv4.
    start = "from rig.sandbox_init import *; start_loopback(); print(flush=True); sys.stdin.read()"
    argv = ["unshare", "--net", sys.executable, "-c", start]
    tests = Path(__file__).parents[1]
    with subprocess.Popen(argv, cwd=tests, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout
        assert holder.stdout.readline(), "cannot make a network namespace"
        yield Path(f"/proc/{holder.pid}/ns/net")


class Machine:
    def __init__(self, name: str, init: int) -> None:
        self.name = name
        self._init = init

    def run(
        self, script: str, user: str = "root", folder: Path | str = "/", check: bool = True
    ) -> subprocess.CompletedProcess[str]:
        """Runs shell code. Its errors are in `stdout` too."""
        enter = ["/usr/bin/nsenter", f"--target={self._init}", "--all", "--root"]
        become = ["setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups"]
        result = subprocess.run(
            [*enter, *become, "env", f"--chdir={folder}", "bash", "-eo", "pipefail", "-c", script],
            env={"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=3 * TIMEOUT_S,
        )
        if check and result.returncode:
            journal = self.run("journalctl -n 30", check=False).stdout
            raise AssertionError(f"{self.name}: {script}\n{result.stdout}\n{journal}")
        return result


@contextmanager
def _own_cgroups() -> Iterator[list[Path]]:
    """A new cgroup in each hierarchy that systemd uses, so that its own stay beneath them."""
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    used = [it[1] for it in mounts if it[2] == "cgroup2" or "name=systemd" in it[3].split(",")]
    groups = [Path(tempfile.mkdtemp(prefix="gpupower-", dir=mount)) for mount in used]
    try:
        for group in groups:
            group.chmod(0o755)
        yield groups
    finally:
        subprocess.run(["find", *groups, "-depth", "-type", "d", "-delete"], check=False)


@contextmanager
def boot(name: str, root: Path, network: Path, options: Sequence[str]) -> Iterator[Machine]:
    """Whatever the machine writes goes to memory, so `root` stays clean."""
    nspawn = ["systemd-nspawn", "--quiet", "--boot", "--register=no", "--keep-unit"]
    nspawn += [f"--directory={root}", "--volatile=overlay", f"--machine=gpupower-{name}"]
    nspawn += [f"--network-namespace-path={network}", "--console=passive", "--resolv-conf=off"]
    with _own_cgroups() as groups:
        join = "".join(f"echo $$ > {group}/cgroup.procs; " for group in groups)
        argv = ["sh", "-ec", f'{join}exec "$@"', "sh", *nspawn, *options, "systemd.show_status=no"]
        with subprocess.Popen(
            argv, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL
        ) as container:
            try:
                machine = Machine(name, wait_until(lambda: _init_of(container), "systemd to start"))
                state = "systemctl is-system-running"
                wait_until(
                    lambda: machine.run(state, check=False).stdout in ("running\n", "degraded\n"),
                    f"{name} to boot",
                )
                machine.run(f"hostname {name}")
                yield machine
            finally:
                container.terminate()


def _init_of(container: subprocess.Popen[bytes]) -> int | None:
    assert container.poll() is None, "systemd-nspawn failed; the cause is printed above"
    listed = ["pgrep", "--parent", str(container.pid), "--exact", "systemd"]
    return int(subprocess.run(listed, capture_output=True, check=False).stdout or 0) or None

"""Real slurmctld and slurmd without gpupower, started anew for each set of files."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from rig.paths import SLURM_ROOT
from rig.sandbox import HOST_NAME, Process, Sandbox
from rig.waiting import TIMEOUT_S, wait_until

GPUS = 8
MAIN_FILE = "main.conf"
# All that Slurm needs beside the slurm.conf that is tried.
MAIN = f"""\
ClusterName=trial
SlurmctldHost={HOST_NAME}
StateSaveLocation=/run/trial
SlurmdSpoolDir=/run/trial
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
MailProg=/bin/true
MpiDefault=none
SelectType=select/cons_tres
SuspendProgram=/bin/true
ResumeProgram=/bin/true
SuspendTime=600
Include slurm.conf
PartitionName=trial Nodes=ALL
"""
# After these, a daemon waits for 20 or 60 seconds, and then stops.
DOOMED = re.compile(r".*(Waiting for gres.conf file|retrying in 1sec up to 60sec).*")


def _expanded(hostlist: str) -> list[str]:
    parts = re.fullmatch(r"([^[]*)\[(\d+)[^]]*](.*)", hostlist)
    if not parts:
        return hostlist.split(",")
    stem, first, rest = parts.groups()
    numbers = [f"{int(first) + it:0{len(first)}}" for it in range(10)]
    return [stem + number + end for number in numbers for end in _expanded(rest)]


def node_names(settings: str) -> list[str]:
    """The first few names of each `NodeName=`, and some that follow them."""
    hostlists = re.findall(r"(?i)NodeName=(?!DEFAULT)(\S+)", settings)
    return [name for hostlist in hostlists for name in _expanded(hostlist)]


class BareSlurm:
    def __init__(self, folder: Path, sandbox: Sandbox) -> None:
        self.conf_folder = folder / "etc/slurm"
        self._folder = folder
        self._sandbox = sandbox
        self.version = self._run("sinfo", "--version").stdout.split()[-1]

    def write(self, files: Mapping[str, str]) -> None:
        shutil.rmtree(self.conf_folder)
        plugin = "disabled" if self.version >= "24.11" else "cgroup/v1"
        own = {MAIN_FILE: MAIN, "cgroup.conf": f"CgroupPlugin={plugin}\n"}
        for name, text in {**own, **files}.items():
            (self.conf_folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.conf_folder / name).write_bytes(text.encode())

    def failure(self, node: str, has_gpus: bool) -> str | None:
        """Why the node does not come up, or a job cannot have all that it offers."""
        self._prepare(node, has_gpus)
        with ExitStack() as running:
            daemons: list[Process] = []
            for argv, port in (["slurmctld", "-Di"], 6817), (["slurmd", "-DN", node], 6818):
                daemons.append(running.enter_context(self._daemon(argv)))
                wait_until(partial(self._has_started, daemons, port), argv[0])
                if stop := self._stop(daemons):
                    return stop
            shown = wait_until(lambda: self._stop(daemons) or self._registered(node), "the node")
            if not re.search(r"State=IDLE(\+CLOUD)? ", shown):
                return shown
            return self._job_failure(node, shown, has_gpus)

    def _settings(self) -> str:
        """All files, without comments, quotes, continued lines and blanks around `=`."""
        text = "\n".join(it.read_text() for it in sorted(self.conf_folder.rglob("*.conf")))
        return re.sub(r'#.*|"|\\\s*\n|[ \t]+(?==)|(?<==)[ \t]+', "", text)

    def _prepare(self, node: str, has_gpus: bool) -> None:
        # slurmctld waits for each name that does not resolve.
        hosts = [HOST_NAME, "localhost", node, *node_names(self._settings())]
        (self._folder / "etc/hosts").write_text("".join(f"127.0.0.1 {it}\n" for it in hosts))
        (self._folder / "log").write_text("")
        shutil.rmtree(state := self._sandbox.path("/run/trial"), ignore_errors=True)
        state.mkdir()
        for minor in range(GPUS):
            (device := self._folder / f"dev/nvidia{minor}").unlink(missing_ok=True)
            if has_gpus:
                device.symlink_to("/dev/null")
        self._fake_detection(has_gpus)

    def _fake_detection(self, has_gpus: bool) -> None:
        """Slurm reads fake_gpus.conf even without AutoDetect, so it must be absent then."""
        (fake := self.conf_folder / "fake_gpus.conf").unlink(missing_ok=True)
        text = self._settings()
        modes = re.findall(r"(?im)^\s*(?:NodeName=\S+ .*)?AutoDetect=(\w+)", text)
        known = {"nvml", "rsmi", *(["nvidia"] if self.version >= "24.11" else [])}
        if has_gpus and modes and modes[-1].lower() in known:
            name = "_".join(["nvidia", *re.findall(r"gpu:(?!\d:)([\w.-]+):", text)]).lower()
            lines = [f"{name}|1|(null)|(null)|/dev/nvidia{it}\n" for it in range(GPUS)]
            fake.write_text("".join(lines))

    def _registered(self, node: str) -> str | None:
        shown = self._run("scontrol", "-o", "show", "node", node).stdout
        return shown if re.search(r"SlurmdStartTime=\d|INVALID_REG|not found", shown) else None

    def _job_failure(self, node: str, shown: str, has_gpus: bool) -> str | None:
        offered = re.sub(r"\(.*?\)", "", shown.split(" Gres=")[1].split()[0]).split(",")
        wanted = {it for it in offered if it.startswith("gpu")} or {"none"}
        settings = self._settings()
        if has_gpus and re.search(r"(?i)\b(Gres=|Name=gpu)", settings):
            lines = re.findall(rf"(?i)NodeName={node[0]}.*", settings)
            others = re.findall(r",(shard|nic):", "".join(lines))
            wanted.update(f"{name}:1" for name in ["gpu", *others])
        for gres in sorted(wanted):
            wait_until(lambda: not self._run("squeue", "-h").stdout, "the last job to end")
            result = self._run("srun", "-I5", "-ptrial", f"-w{node}", f"--gres={gres}", "env")
            if result.returncode or ("gpu" in gres and "SLURM_STEP_GPUS=" not in result.stdout):
                return f"--gres={gres}: {result.stderr or 'the job was given no device'}"
        return None

    def _stop(self, daemons: list[Process]) -> str | None:
        log = (self._folder / "log").read_text(errors="replace")
        if doomed := DOOMED.search(log):
            return doomed[0]
        return f"stopped: {log[-300:]}" if any(it.poll() is not None for it in daemons) else None

    def _has_started(self, daemons: list[Process], port: int) -> bool:
        return bool(self._stop(daemons)) or self._sandbox.listens(port)

    @contextmanager
    def _daemon(self, argv: list[str]) -> Iterator[Process]:
        with (self._folder / "log").open("a") as log:
            process = self._sandbox.spawn(argv, **self._as_root(), stdout=log, stderr=log)
        with process:
            try:
                yield process
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

    def _run(self, *argv: str) -> subprocess.CompletedProcess[str]:
        process = self._sandbox.spawn(argv, **self._as_root())
        stdout, stderr = process.communicate(timeout=TIMEOUT_S)
        return subprocess.CompletedProcess(argv, process.returncode, stdout, stderr)

    def _as_root(self) -> dict[str, Any]:
        env = {"PATH": "/usr/sbin:/usr/bin", "SLURM_CONF": f"/etc/slurm/{MAIN_FILE}"}
        return {"user": "root", "env": env, "cwd": self._folder}


@contextmanager
def bare_slurm() -> Iterator[BareSlurm]:
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        for name in ("dev/nvidia-caps", "etc/munge", "etc/slurm", "var-lib"):
            (folder / name).mkdir(parents=True)
        for minor in range(32):
            (folder / f"dev/nvidia-caps/nvidia-cap{minor}").symlink_to("/dev/null")
        (folder / "etc/slurm" / MAIN_FILE).write_text(MAIN.partition("Include")[0])
        (key := folder / "etc/munge/munge.key").touch(0o600)
        key.write_bytes(os.urandom(128))
        sandbox = Sandbox(SLURM_ROOT, folder, [])
        cleanup.callback(sandbox.close)
        munged = ["/usr/sbin/munged", "--foreground", "--force", "--seed-file=/run/munge/seed"]
        quiet = subprocess.DEVNULL
        sandbox.spawn(munged, user="root", env={}, cwd=folder, stdout=quiet, stderr=quiet)
        wait_until(sandbox.path("/run/munge/munge.socket.2").exists, "munged")
        yield BareSlurm(folder, sandbox)

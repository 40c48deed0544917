"""A private cluster: real MUNGE, Slurm and gpupower over simulated GPUs."""

import http.client
import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import IO, Any, Self

from rig import cgroups
from rig.daemon import Daemon
from rig.gpus import Gpus
from rig.hooks import Hook, Hooks
from rig.locks import locked
from rig.paths import built
from rig.sandbox import USERS, Process, Sandbox
from rig.setup import FIRST_SLURMD_PORT, Setup
from rig.waiting import TIMEOUT_S, wait_until

SLURMCTLD_PORT = 6817
SERVER_PORT = 6840
GPU_MINORS = 16
# The driver numbers three files of its own, then 135 for each GPU.
MIG_CAP_MINORS = 3 + 135 * GPU_MINORS
PRODUCT = ("gpupower", "gpupowerd", "gpupower-hook", "libspank_gpupower.so")

Result = subprocess.CompletedProcess[str]


class Cluster:
    """Runs from its creation to the end of its `with` block."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.nodes = [node.name for node in setup.hardware()]
        # Whether the test fixture calls `check_clean`.
        self.expect_clean = True
        with ExitStack() as cleanup:
            cleanup.callback(os.umask, os.umask(0o022))
            # Under /tmp itself, because every user of the cluster must be able to reach it.
            self.folder = Path(tempfile.mkdtemp(prefix="gpupower-", dir="/tmp"))
            cleanup.callback(shutil.rmtree, self.folder)
            self.work = self.folder / "work"
            self.state = self.folder / "state"
            self.etc = self.folder / "etc"
            self.gpus = Gpus(self.folder / "nvml", setup.hardware(), setup.library, setup.timing)
            hook = self.folder / "bin/gpupower-hook" if setup.hooks else Path("/bin/true")
            self.hooks = Hooks(self.folder / "hooks", hook)
            self._write_files()
            if setup.constrain_devices:
                cleanup.enter_context(cgroups.private_hierarchies(self.folder, self.nodes))
            self.sandbox = Sandbox(setup.slurm_root, self.folder, self.nodes)
            cleanup.callback(self.sandbox.close)
            self._define_daemons()
            self._start_daemons()
            self._cleanup = cleanup.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self._cleanup.close()

    def spawn(
        self, *argv: str | Path, user: str = "root", env: Mapping[str, str] | None = None
    ) -> Process:
        """Starts a command in `work`, with pipes for its input and output."""
        env = self._environment(user, env)
        return self.sandbox.spawn(argv, user=user, env=env, cwd=self.work, stdin=subprocess.PIPE)

    def run(
        self,
        *argv: str | Path,
        user: str = "root",
        env: Mapping[str, str] | None = None,
        stdin: str = "",
        check: bool = True,
        timeout_s: float = TIMEOUT_S,
    ) -> Result:
        return _finish(argv, self.spawn(*argv, user=user, env=env), stdin, check, timeout_s)

    def gpupower(self, *arguments: str, user: str = "root") -> Any:  # noqa: ANN401
        """What a successful `gpupower ... --json` prints."""
        return json.loads(self.run("gpupower", *arguments, "--json", user=user).stdout)

    def call_hook(
        self,
        hook: Hook,
        job_id: int,
        *,
        node: str = "n1",
        gpus: str = "0",
        user: str = "alice",
        env: Mapping[str, str | None] | None = None,
    ) -> Result:
        """Runs the real hook as Slurm would for `user`'s job. None in `env` removes a variable."""
        made: dict[str, str | None] = {
            "SLURM_SCRIPT_CONTEXT": hook.value,
            "SLURM_CLUSTER_NAME": "lab",
            "SLURM_JOB_ID": str(job_id),
            "SLURM_JOB_USER": user,
            "SLURM_JOB_UID": str(USERS[user]),
            "SLURM_JOB_GID": str(USERS[user]),
            "SLURM_JOB_PARTITION": "gpu",
            "SLURM_JOB_NUM_NODES": "1",
            "SLURM_JOB_RESTART_COUNT": "0",
            "SLURM_JOB_NODELIST": node,
        }
        if hook.on_node:
            made |= {"SLURMD_NODENAME": node, "SLURM_CONF": "/etc/slurm/slurm.conf"}
            made |= {"SLURM_JOB_GPUS": gpus or None, "CUDA_VISIBLE_DEVICES": gpus or None}
        exact = {key: value for key, value in {**made, **(env or {})}.items() if value is not None}
        argv = [self.hooks.program]
        caller = "root" if hook.on_node else "slurm"
        process = self.sandbox.spawn(argv, user=caller, env=exact, cwd=self.work)
        return _finish(argv, process, None, check=False, timeout_s=TIMEOUT_S)

    def http(
        self,
        path: str,
        method: str = "GET",
        body: bytes | None = None,
        headers: Mapping[str, str] | None = None,
        port: int = SERVER_PORT,
    ) -> tuple[int, bytes]:
        """The status and body of gpupowerd's answer."""
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_S)
        try:
            with self.sandbox.network():
                connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()

    def sbatch(self, *options: str, script: str = "true", user: str = "alice") -> int:
        """Submits a shell script, and returns the job's id."""
        text = f"#!/bin/sh\n{script}\n"
        return int(self.run("sbatch", "--parsable", *options, stdin=text, user=user).stdout)

    def start_job(self, *options: str, user: str = "alice") -> int:
        """Submits a job that runs until `end_job`, and returns once its script has started."""
        job = f"{self.work}/job-$SLURM_JOB_ID"
        script = f": > {job}.started; until [ -e {job}.end ]; do sleep 0.05; done"
        job_id = self.sbatch(*options, script=script, user=user)
        started = self.work / f"job-{job_id}.started"
        wait_until(lambda: started.exists() or self._is_over(job_id), f"job {job_id} to start")
        assert started.exists(), f"job {job_id} ended as {self.job_state(job_id)} before its script"
        return job_id

    def end_job(self, job_id: int) -> str:
        (self.work / f"job-{job_id}.end").touch()
        return self.wait_job(job_id)

    def job_state(self, job_id: int) -> str:
        return self.run("squeue", "-h", "-t", "all", "-j", str(job_id), "-o", "%T").stdout.strip()

    def wait_state(self, job_id: int, state: str) -> None:
        wait_until(lambda: self.job_state(job_id) == state, f"job {job_id} to be {state}")

    def wait_job(self, job_id: int) -> str:
        """Waits until the job and its epilogs are over, and returns its final state."""
        wait_until(lambda: self._is_over(job_id), f"job {job_id} to end")
        return self.job_state(job_id)

    def wait_idle(self, timeout_s: float = TIMEOUT_S) -> None:
        wait_until(lambda: not self._queue("%A"), "all jobs and their epilogs to end", timeout_s)

    def wait_registered(self) -> None:
        wait_until(self._all_registered, "the nodes to register")

    def wait_file(self, name: str) -> str:
        """Waits until a file in `work` has text, and returns that."""
        path = self.work / name
        return wait_until(lambda: path.read_text() if path.exists() else None, f"text in {name}")

    def output(self, job_id: int) -> str:
        """What a batch job has printed."""
        return (self.work / f"slurm-{job_id}.out").read_text()

    def node_states(self) -> dict[str, str]:
        lines = self.run("sinfo", "-hN", "-o", "%N %T").stdout.splitlines()
        return {line.split()[0]: line.split()[1] for line in lines}

    def reboot(self, node: str) -> None:
        """Resets the node's GPUs while its slurmd and agent are dead. Its jobs' tasks live on."""
        daemons = [it for it in (self.slurmd[node], self.agents[node]) if it.running]
        for daemon in daemons:
            daemon.kill()
        self.gpus.reboot(node)
        for daemon in daemons:
            daemon.start()

    def freeze_agent(self, node: str) -> None:
        """Sends SIGSTOP while the agent holds no lock, which would stop others too."""
        agent = self.agents[node].process

        def has_stopped() -> bool:
            threads = Path(f"/proc/{agent.pid}/task").glob("*/stat")
            try:
                return all(it.read_text().rpartition(") ")[2][0] == "T" for it in threads)
            except (FileNotFoundError, ProcessLookupError):
                return False

        with locked(self.state / node / "lock"), self.gpus.between_calls(node):
            agent.send_signal(signal.SIGSTOP)
            wait_until(has_stopped, "the agent to stop")

    def check_clean(self, restore_timeout_s: float = 15) -> None:
        """Lifts disturbances and cancels jobs; then no node may be drained, nor a GPU changed."""
        self.gpus.clear_faults()
        self.hooks.restore()
        self.hooks.open_gates()
        for daemon in (self.slurmctld, *self.slurmd.values()):
            if not daemon.running:
                daemon.start()
        if jobs := self._queue("%F"):
            self.run("scancel", *jobs, check=False)
            self.wait_idle()
        drained = self.run("sinfo", "-hN", "-t", "drain,fail", "-o", "%N: %E").stdout
        assert not drained, f"drained nodes:\n{drained}"
        # Under a budget, an idle GPU rightly holds the idle limit, and persistence mode with it.
        settings = ["requested_profiles"]
        if self.setup.topology is None:
            settings += ["limit_w", "persistence", "ceiling_mhz"]
        try:
            wait_until(lambda: not self.gpus.changes(settings), "a restore", restore_timeout_s)
        except TimeoutError as error:
            raise AssertionError("\n".join(self.gpus.changes(settings))) from error

    def logs(self) -> dict[str, str]:
        paths = sorted((self.folder / "log").glob("*.log"))
        return {path.name: path.read_text(errors="replace") for path in paths}

    def _is_over(self, job_id: int) -> bool:
        return str(job_id) not in self._queue("%A %F")

    def _queue(self, columns: str) -> set[str]:
        return set(self.run("squeue", "-h", "-o", columns).stdout.split())

    def _environment(self, user: str, extra: Mapping[str, str] | None) -> dict[str, str]:
        path = f"{self.folder}/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        return {"PATH": path, "HOME": str(self.work), "USER": user, **(extra or {})}

    def _write_files(self) -> None:
        self.folder.chmod(0o755)
        folders = ["bin", "dev/nvidia-caps", "etc/munge", "log", "spool/slurmctld", "state", "work"]
        for name in [*folders, "var-lib/gpupower", *(f"spool/{node}" for node in self.nodes)]:
            (self.folder / name).mkdir(parents=True)
        self.work.chmod(0o777)
        for name in ("log", "spool/slurmctld"):
            os.chown(self.folder / name, USERS["slurm"], USERS["slurm"])
        for name, text in self.setup.etc_files(self.folder, self.gpus.library).items():
            (self.etc / name).parent.mkdir(parents=True, exist_ok=True)
            (self.etc / name).write_text(text)
        key = self.etc / "munge/munge.key"
        key.touch(0o600)
        key.write_bytes(os.urandom(128))
        # Slurm needs only that a GPU's file is some character device.
        devices = [f"nvidia{minor}" for minor in range(GPU_MINORS)]
        if "nvidia-caps" in (self.etc / "slurm/gres.conf").read_text():
            devices += [f"nvidia-caps/nvidia-cap{minor}" for minor in range(MIG_CAP_MINORS)]
        for minor, device in enumerate(devices):
            if self.setup.constrain_devices:
                cgroups.make_device(self.folder / "dev" / device, minor)
            else:
                (self.folder / "dev" / device).symlink_to("/dev/null")
        if self.setup.hooks or self.setup.plugin or self.setup.server:
            for name in PRODUCT:
                _link_or_copy(built(name, self.setup.binaries), self.folder / "bin" / name)

    def _define_daemons(self) -> None:
        munge_socket = self.sandbox.path("/run/munge/munge.socket.2")
        # --force, because munged distrusts any key under /tmp.
        munged = ["munged", "--foreground", "--force", "--seed-file=/run/munge/seed"]
        self.munged = self.daemon("munged", munged, munge_socket.exists)
        self.slurmctld = self.daemon(
            "slurmctld", ["slurmctld", "-D"], partial(self.listens, SLURMCTLD_PORT)
        )
        self.slurmd = {
            node: self.daemon(
                f"slurmd-{node}", ["slurmd", "-D", "-N", node], partial(self.listens, port)
            )
            for port, node in enumerate(self.nodes, FIRST_SLURMD_PORT)
        }
        self.server = self.new_server()
        self.agents = {
            node: self.daemon(
                f"agent-{node}",
                ["gpupower-hook", "agent", "--node", node],
                lambda: True,
                {"SLURMD_NODENAME": node},
            )
            for node in self.nodes
        }

    def new_server(self, env: Mapping[str, str] | None = None) -> Daemon:
        argv = ["gpupowerd", "--config", "/etc/gpupower/gpupower.toml"]
        return self.daemon("gpupowerd", argv, self._server_is_healthy, env)

    def daemon(
        self,
        name: str,
        argv: Sequence[str],
        is_ready: Callable[[], bool],
        env: Mapping[str, str] | None = None,
    ) -> Daemon:
        def spawn(log: IO[str]) -> Process:
            full = self._environment("root", env)
            return self.sandbox.spawn(
                argv, user="root", env=full, cwd=self.work, stdout=log, stderr=log
            )

        # Slurm's daemons write the .log file of this name themselves.
        suffix = "out" if name.startswith(("slurmctld", "slurmd-")) else "log"
        return Daemon(self.folder / "log" / f"{name}.{suffix}", spawn, is_ready)

    def _start_daemons(self) -> None:
        self.munged.start(wait=False)
        self.slurm_version = self.run("sinfo", "--version").stdout.split()[-1]
        plugin = "disabled" if self.slurm_version >= "24.11" else "cgroup/v1"
        unused, used = f"CgroupPlugin={plugin}\n", cgroups.cgroup_conf(self.folder)
        (self.etc / "slurm/cgroup.conf").write_text(
            used if self.setup.constrain_devices else unused
        )
        self.munged.wait_ready()
        self.slurmctld.start()
        others = [*self.slurmd.values(), *([self.server] if self.setup.server else [])]
        for daemon in others:
            daemon.start(wait=False)
        for daemon in others:
            daemon.wait_ready()
        if self.setup.agents:
            for agent in self.agents.values():
                agent.start()
        self.wait_registered()

    def _all_registered(self) -> bool:
        return not any(re.search(r"^unk|\*$", state) for state in self.node_states().values())

    def listens(self, port: int) -> bool:
        return self.sandbox.listens(port)

    def _server_is_healthy(self) -> bool:
        try:
            return self.http("/v1/health")[0] == 200
        except ConnectionError:
            return False


def _link_or_copy(source: Path, target: Path) -> None:
    """Other users may have no way into the checkout, and a build must not change a running test."""
    try:
        if source.stat().st_mode & 0o005 == 0o005:
            return target.hardlink_to(source)
    except OSError:
        pass  # Another file system.
    shutil.copyfile(source, target)
    target.chmod(0o755)


def _finish(
    argv: Sequence[str | Path], process: Process, stdin: str | None, check: bool, timeout_s: float
) -> Result:
    command = " ".join(map(str, argv))
    try:
        stdout, stderr = process.communicate(stdin, timeout_s)
    except subprocess.TimeoutExpired as error:
        process.kill()
        raise TimeoutError(f"`{command}` ran over {timeout_s:g} s: {error.stderr!r}") from None
    if check and process.returncode:
        raise AssertionError(f"`{command}` exited with {process.returncode}:\n{stdout}{stderr}")
    return Result(argv, process.returncode, stdout, stderr)

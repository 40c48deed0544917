"""The faults that strike the cluster while its jobs run."""

import errno
import random
import signal
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from subprocess import TimeoutExpired

from rig import Cluster, Fault, Hook, wait_until
from rig.daemon import Daemon
from rig.standby import LEADS, STANDS_BY, Pair

HOOK_DEADLINE_S = 5
UNKNOWN_ERROR = 999
# Wide enough for a kill to fall between two writes.
SLOW_WRITES = Fault.delay(0.005).on("Set")

# Each kills some of its jobs' hooks after 1 to 59 ms, and logs those that were still running.
PRELUDE = """
PATH=/usr/bin:/bin
dice=$(od -An -N2 -tu2 /dev/urandom)
delay=$(printf 0.%03d $((dice / 16 % 59 + 1)))
note() {{ echo "$1 $SLURM_SCRIPT_CONTEXT $SLURM_JOB_ID $SLURMD_NODENAME" >> {log}; }}
"""
CONTROLLER_HOOK = """
[ $((dice % 8)) = 0 ] || exec "$HOOK"
timeout --foreground -s KILL "$delay" "$HOOK"
status=$?
[ $status -lt 124 ] && exit $status
note whole
kill -9 $$
"""
# Slurm drains a node whose Prolog or Epilog dies by a signal, whatever the program. So when a
# whole hook is killed, this script hides that. When its worker is killed, Slurm sees its status.
NODE_HOOK = """
case $((dice % 16)) in
0)  timeout --foreground -s KILL "$delay" "$HOOK"
    status=$?
    [ $status -lt 124 ] && exit $status
    note whole; exit 0 ;;
1)  "$HOOK" &
    sleep "$delay"
    pkill -KILL --parent $! && note worker
    wait $! ;;
*)  exec "$HOOK" ;;
esac
"""


def mount_small_disks(cluster: Cluster) -> None:
    """Call it while no part of gpupower runs."""
    for folder in (cluster.state, *(cluster.state / node for node in cluster.nodes)):
        cluster.run("mkdir", "-p", folder)
        cluster.run("mount", "-t", "tmpfs", "-o", "size=64m,mode=755", "tmpfs", folder)


class Mishaps:
    def __init__(self, cluster: Cluster, seed: int, pair: Pair | None) -> None:
        self.struck: Counter[str] = Counter()
        self.hung_shutdowns = 0
        self._cluster = cluster
        self._dice = random.Random(seed)
        self._kills = cluster.work / "kills.log"
        self._kinds: dict[str, Callable[[str], None]] = {
            "kill -9 of an agent": lambda node: self._kill(cluster.agents[node]),
            "slurmctld restart": self._restart_slurmctld,
            "hanging NVML": lambda node: self._disturb_nvml(node, Fault.hang(), HOOK_DEADLINE_S),
            "slow NVML": lambda node: self._disturb_nvml(node, Fault.delay(0.05)),
            "failing NVML": lambda node: self._disturb_nvml(node, Fault.error(UNKNOWN_ERROR)),
            "full disk on a node": lambda node: self._fill(cluster.state / node),
            "damaged node record": self._damage_record,
        }
        if pair is None:
            self._kinds["kill -9 of the server"] = lambda _: self._kill(cluster.server)
            self._kinds["full disk on the server"] = lambda _: self._fill(cluster.state)
        else:
            self._kinds["kill -9 of the leader"] = lambda _: self._kill(pair.leader())
            self._kinds["frozen leader"] = lambda _: self._freeze_leader(pair)
            self._kinds["kill -9 of MariaDB"] = lambda _: self._kill(pair.database)
        self._round: list[str] = []

    def start_killing_hooks(self) -> None:
        self._kills.touch()
        self._kills.chmod(0o666)
        for hook in Hook:
            script = NODE_HOOK if hook.on_node else CONTROLLER_HOOK
            self._cluster.hooks.wrap(hook, PRELUDE.format(log=self._kills) + script)
        for node in self._cluster.nodes:
            self._cluster.gpus.inject(node, SLOW_WRITES)

    def strike(self) -> str:
        """One fault from its start to its end. Gives its kind, which comes once in each round."""
        if not self._round:
            self._round = self._dice.sample(list(self._kinds), len(self._kinds))
        kind = self._round.pop()
        self._kinds[kind](self._dice.choice(self._cluster.nodes))
        self.struck[kind] += 1
        return kind

    def has_lost_both_hooks(self, job: int, node: str) -> bool:
        kills = self._kills.read_text()
        return all(f" {hook}_slurmd {job} {node}\n" in kills for hook in ("prolog", "epilog"))

    def counts(self) -> dict[str, int]:
        parts = Counter(self._kills.read_text().split())
        hooks = {"kill -9 of a hook": parts["whole"], "kill -9 of a hook's worker": parts["worker"]}
        return {kind: self.struck[kind] for kind in self._kinds} | hooks

    def _last(self, most_s: float) -> None:
        time.sleep(self._dice.uniform(0, most_s))

    def _kill(self, daemon: Daemon) -> None:
        daemon.kill()
        self._last(4)
        daemon.start()

    def _freeze_leader(self, pair: Pair) -> None:
        frozen = pair.leader()
        frozen.process.send_signal(signal.SIGSTOP)
        pair.wait_health(pair.other(frozen), LEADS)
        self._last(4)
        frozen.process.send_signal(signal.SIGCONT)
        pair.wait_health(frozen, STANDS_BY)

    def _restart_slurmctld(self, _node: str) -> None:
        slurmctld = self._cluster.slurmctld
        try:
            slurmctld.stop()
        except TimeoutExpired:
            # 22.05 can hang after it has saved its state and killed the running hooks.
            slurmctld.kill()
            self.hung_shutdowns += 1
        slurmctld.start()

    def _disturb_nvml(self, node: str, fault: Fault, least_s: float = 1) -> None:
        gpus = self._cluster.gpus
        gpus.clear_faults(node)
        gpus.inject(node, fault, after=self._dice.randrange(200))
        time.sleep(least_s)
        self._last(HOOK_DEADLINE_S)
        gpus.clear_faults(node)
        gpus.inject(node, SLOW_WRITES)

    def _fill(self, folder: Path) -> None:
        filler = self._cluster.sandbox.path(str(folder / "filler"))
        until = time.monotonic() + self._dice.uniform(2, 6)
        with filler.open("wb", buffering=0) as file:
            # Whatever is freed meanwhile is taken too.
            while time.monotonic() < until:
                try:
                    file.write(bytes(1 << 20))
                except OSError as error:
                    if error.errno != errno.ENOSPC:
                        raise
                    time.sleep(0.05)
        filler.unlink()

    def _damage_record(self, node: str) -> None:
        record = self._cluster.sandbox.path(str(self._cluster.state / node / "record.json"))
        set_aside = record.with_suffix(".damaged")
        set_aside.unlink(missing_ok=True)

        def is_noticed() -> bool:
            # A writer that had read the record before may replace the damage unseen.
            if not set_aside.exists() and record.exists():
                record.write_bytes(self._dice.choice([b"", b'{"version":1,"con', bytes(4096)]))
            return set_aside.exists()

        wait_until(is_noticed, f"{node} to notice its damaged record")

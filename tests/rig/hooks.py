"""What Slurm runs as each hook: a link to the program, until a test puts a script in its place."""

import tempfile
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from rig.waiting import wait_until


class Hook(Enum):
    """The values are those of SLURM_SCRIPT_CONTEXT."""

    PROLOG_SLURMCTLD = "prolog_slurmctld"
    PROLOG = "prolog_slurmd"
    EPILOG = "epilog_slurmd"
    EPILOG_SLURMCTLD = "epilog_slurmctld"

    @property
    def key(self) -> str:
        """Its name in slurm.conf."""
        return self.name.title().replace("_", "")

    @property
    def on_node(self) -> bool:
        return self in (Hook.PROLOG, Hook.EPILOG)


@dataclass(frozen=True)
class Gate:
    """Holds hooks until it is opened."""

    folder: Path

    def arrivals(self) -> int:
        return len(list(self.folder.glob("arrived.*")))

    def wait_reached(self, count: int = 1) -> None:
        wait_until(lambda: self.arrivals() >= count, f"{count} hook(s) to reach the gate")

    def open(self) -> None:
        (self.folder / "open").touch()


class Hooks:
    """A change holds from a hook's next run. With `node`, other nodes keep the plain hook."""

    def __init__(self, folder: Path, program: Path) -> None:
        self._folder = folder
        self._gates: list[Gate] = []
        self.program = program
        folder.mkdir()
        self.restore()

    def wrap(self, hook: Hook, script: str, node: str | None = None) -> None:
        """Runs shell code instead, in which "$HOOK" is the real hook."""
        only_here = f'[ "$SLURMD_NODENAME" = {node} ] || exec "$HOOK"\n' if node else ""
        draft = self._folder / "draft"
        draft.write_text(f"#!/bin/sh\nHOOK={self.program}\n{only_here}{script}\n")
        draft.chmod(0o755)
        draft.replace(self._folder / hook.value)

    def slow(self, hook: Hook, seconds: float, node: str | None = None) -> None:
        self.wrap(hook, f'sleep {seconds}; exec "$HOOK"', node)

    def lose(self, hook: Hook, node: str | None = None) -> None:
        self.wrap(hook, "exit 0", node)

    def repeat(self, hook: Hook, node: str | None = None) -> None:
        self.wrap(hook, '"$HOOK"; exec "$HOOK"', node)

    def fail(self, hook: Hook, node: str | None = None, *, after: bool = False) -> None:
        """Exits 1 instead of running the real hook, or after it."""
        self._interpose(hook, "exit 1", node, after)

    def kill(self, hook: Hook, node: str | None = None, *, after: bool = False) -> None:
        """Dies by SIGKILL instead of running the real hook, or after it."""
        self._interpose(hook, "kill -9 $$", node, after)

    def gate(self, hook: Hook, node: str | None = None, *, after: bool = False) -> Gate:
        """Blocks before the real hook, or after it, until the gate opens."""
        gate = Gate(Path(tempfile.mkdtemp(prefix="gate.", dir=self._folder)))
        gate.folder.chmod(0o777)
        self._gates.append(gate)
        wait = f"until [ -e {gate.folder}/open ]; do sleep 0.02; done"
        self._interpose(hook, f": > {gate.folder}/arrived.$$; {wait}", node, after)
        return gate

    def capture(self, log: Path) -> None:
        """Appends what all hooks print to a file. Slurm throws it away."""
        log.touch()
        log.chmod(0o666)
        for hook in Hook:
            self.wrap(hook, f'exec "$HOOK" >> {log} 2>&1')

    def restore(self, *hooks: Hook) -> None:
        """Undoes the wrapping of these hooks, or all. Runs that are at a gate stay there."""
        for hook in hooks or Hook:
            draft = self._folder / "draft"
            draft.symlink_to(self.program)
            draft.replace(self._folder / hook.value)

    def open_gates(self) -> None:
        for gate in self._gates:
            gate.open()

    def _interpose(self, hook: Hook, code: str, node: str | None, after: bool) -> None:
        script = f'"$HOOK"; status=$?; {code}; exit $status' if after else f'{code}; exec "$HOOK"'
        self.wrap(hook, script, node)

"""A daemon of the cluster, which tests can kill and start again."""

import signal
from collections.abc import Callable
from pathlib import Path
from typing import IO

from rig.sandbox import Process
from rig.waiting import TIMEOUT_S, wait_until


class Daemon:
    def __init__(
        self, log: Path, spawn: Callable[[IO[str]], Process], is_ready: Callable[[], bool]
    ) -> None:
        self.log = log
        self._spawn = spawn
        self._is_ready = is_ready
        self._process: Process | None = None

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    @property
    def process(self) -> Process:
        assert self._process, f"{self.log.stem} was never started"
        return self._process

    def start(self, *, wait: bool = True) -> None:
        assert not self.running, f"{self.log.stem} is running already"
        with self.log.open("a") as log:
            self._process = self._spawn(log)
        if wait:
            self.wait_ready()

    def wait_ready(self) -> None:
        wait_until(lambda: not self.running or self._is_ready(), f"{self.log.stem} to start")
        if not self.running:
            status = self.process.returncode
            raise RuntimeError(f"{self.log.stem} exited with {status}:\n{self.log.read_text()}")

    def stop(self, how: signal.Signals = signal.SIGTERM) -> int:
        self.process.send_signal(how)
        return self.process.wait(TIMEOUT_S)

    def kill(self) -> None:
        self.stop(signal.SIGKILL)

    def restart(self, how: signal.Signals = signal.SIGKILL) -> None:
        self.stop(how)
        self.start()

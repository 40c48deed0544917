"""A private cluster whose `[dps]` names the stand-in, on the cluster's own loopback."""

import os
import ssl
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from socketserver import BaseRequestHandler, ThreadingTCPServer
from typing import Any, Literal

from rig.cluster import Cluster
from rig.dps import dpsctl, gateway
from rig.dps.model import Model
from rig.sandbox import USERS
from rig.tls import make_server_certificate
from rig.waiting import wait_until

PORT = 8443
PASSWORD = 'correct "horse" battery'
CREDENTIALS = 'credentials = "dps.secret"\n'
SECTIONS = {
    "https": f'url = "https://ctl:{PORT}/api"\nca = "dps-ca.pem"\n{CREDENTIALS}',
    "http": f'url = "http://127.0.0.1:{PORT}/api"\n',
    "dpsctl": f'dpsctl = "./dpsctl"\ndpsctl_args = {dpsctl.GLOBAL_FLAGS}\n{CREDENTIALS}',
}


class _Server(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def handle_error(self, request: Any, client_address: Any) -> None:  # noqa: ANN401
        # Clients rightly hang up on a slow answer and on a strange certificate.
        if not isinstance(sys.exception(), OSError):
            super().handle_error(request, client_address)


class DpsSite:
    def __init__(
        self,
        start_cluster: Callable[..., Cluster],
        transport: Literal["https", "http", "dpsctl"],
        gpupower_toml: str = "",
        **setup: Any,  # noqa: ANN401
    ) -> None:
        """`gpupower_toml` goes on from the end of `[dps]`."""
        self.transport = transport
        self.cluster = start_cluster(
            gpupower_toml=f"[dps]\n{SECTIONS[transport]}{gpupower_toml}", **setup
        )
        self.dps = Model(self.cluster.gpus)
        self.accounts = gateway.Accounts(None if transport == "http" else PASSWORD)
        self.dpsctl_runs: list[tuple[int, list[str]]] = []
        self._running = ExitStack()

        folder = self.cluster.etc / "gpupower"
        self.credentials, self.ca = folder / "dps.secret", folder / "dps-ca.pem"
        self.credentials.touch(0o600)
        self.credentials.write_text(f"username = 'slurm'\npassword = '{PASSWORD}'\n")
        os.chown(self.credentials, USERS["slurm"], USERS["slurm"])
        (folder / "dpsctl").write_text(dpsctl.SCRIPT.format(port=PORT))
        (folder / "dpsctl").chmod(0o755)
        self._tls = self._make_tls(folder / "gateway.pem") if transport == "https" else None
        self.start()

    def _make_tls(self, certificate: Path) -> ssl.SSLContext:
        make_server_certificate(self.ca, certificate)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, certificate.with_suffix(".key"))
        return context

    def start(self) -> None:
        handler: type[BaseRequestHandler] = gateway.handler(self.dps, self.accounts)
        if self.transport == "dpsctl":
            handler = dpsctl.handler(self.dps, self.accounts, self.dpsctl_runs)
        with self.cluster.sandbox.network():
            server = self._running.enter_context(_Server(("127.0.0.1", PORT), handler))
        if self._tls:
            server.socket = self._tls.wrap_socket(
                server.socket, server_side=True, do_handshake_on_connect=False
            )
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        self._running.callback(server.shutdown)

    def stop(self) -> None:
        self._running.close()

    def wait_groups(self, *names: str) -> None:
        wait_until(lambda: {*self.dps.groups} == {*names}, f"DPS to have only the groups {names}")

    def wait_quiet(self) -> None:
        """Waits for the clean-ups that hooks have left running."""

        def is_cleanup(process: Path) -> bool:
            try:
                return b"dps-cleanup" in (process / "cmdline").read_bytes()
            except OSError:
                return False

        processes = self.cluster.sandbox.path("/proc")
        wait_until(lambda: not any(map(is_cleanup, processes.glob("[0-9]*"))), "the clean-ups")

"""Two gpupowerd on one MariaDB database, set up as docs/database.md says."""

import secrets
import signal
import tomllib
from functools import partial

import tomli_w

from rig.cluster import SERVER_PORT, Cluster
from rig.daemon import Daemon
from rig.mariadb import start_mariadb
from rig.waiting import wait_until

PORTS = (SERVER_PORT, SERVER_PORT + 1)
NAMES = ("gpupower", "standby")
SQL = """
CREATE DATABASE gpupower;
CREATE USER gpupower IDENTIFIED BY '{password}';
GRANT ALL ON gpupower.* TO gpupower;
"""
LEADS, STANDS_BY = 200, 503


class Pair:
    """Moves a running cluster from SQLite to MariaDB, and gives it a standby."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.password_file = cluster.etc / "gpupower/database-password"
        self.password_file.touch(0o600)
        self.password_file.write_text(password := secrets.token_hex(16))
        self.database = start_mariadb(cluster, SQL.format(password=password))
        cluster.gpupower("backup", "move.db")
        cluster.server.stop()
        self.servers = [self._define(name, port) for name, port in zip(NAMES, PORTS, strict=True)]
        cluster.run("gpupowerd", "--load-backup", "move.db")
        for server in self.servers:
            server.start()
            self.leader()
        for agent in cluster.agents.values():
            if agent.running:
                agent.restart(signal.SIGTERM)

    def _define(self, name: str, port: int) -> Daemon:
        folder = self._cluster.etc / "gpupower"
        config = tomllib.loads((folder / "gpupower.toml").read_text())
        config["server"] |= {
            "url": [f"http://127.0.0.1:{port}" for port in PORTS],
            "listen": f"127.0.0.1:{port}",
            "database": "mysql://gpupower@127.0.0.1/gpupower",
            "database_password_file": self.password_file.name,
        }
        if port != SERVER_PORT:
            config["state_dir"] = str(self._cluster.folder / "standby")
        (folder / f"{name}.toml").write_text(tomli_w.dumps(config))
        argv = ["gpupowerd", "--config", f"/etc/gpupower/{name}.toml"]
        return self._cluster.daemon(f"{name}d", argv, partial(self._cluster.listens, port))

    def health(self, server: Daemon) -> int | None:
        try:
            return self._cluster.http("/v1/health", port=PORTS[self.servers.index(server)])[0]
        except ConnectionError:
            return None

    def leader(self) -> Daemon:
        """Waits for one. No server may be frozen."""
        return wait_until(
            lambda: next((it for it in self.servers if self.health(it) == LEADS), None), "a leader"
        )

    def other(self, server: Daemon) -> Daemon:
        return self.servers[1 - self.servers.index(server)]

    def wait_health(self, server: Daemon, health: int) -> None:
        wait_until(lambda: self.health(server) == health, f"{server.log.stem} to answer {health}")

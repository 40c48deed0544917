"""slurmdbd on MariaDB, inside a private cluster."""

import os
import signal
from pathlib import Path
from typing import IO

from rig.cluster import Cluster
from rig.daemon import Daemon
from rig.sandbox import USERS, Process
from rig.waiting import wait_until

SLURMDBD_CONF = """DbdHost=localhost
SlurmUser=slurm
PidFile={folder}/spool/slurmctld/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
"""
SLURM_CONF = """AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=localhost
AccountingStorageEnforce=associations,qos
"""
# A scratch database: nothing in it has to survive, and only this cluster can reach it.
MARIADB = (
    "mariadbd --no-defaults --user=root --skip-grant-tables --bind-address=127.0.0.1 "
    "--innodb-flush-log-at-trx-commit=0 --innodb-log-file-size=8M --innodb-doublewrite=0 "
    "--debug-no-sync"
)


def _start(cluster: Cluster, name: str, argv: list[str], port: int) -> Daemon:
    def spawn(log: IO[str]) -> Process:
        env = {"PATH": "/usr/sbin:/usr/bin"}
        return cluster.sandbox.spawn(
            argv, user="root", env=env, cwd=cluster.work, stdout=log, stderr=log
        )

    def listens() -> bool:
        sockets = cluster.sandbox.path("/proc/1/net/tcp").read_text()
        return f":{port:04X} 00000000:0000 0A" in sockets

    daemon = Daemon(cluster.folder / f"log/{name}.log", spawn, listens)
    daemon.start()
    return daemon


def start_accounting(cluster: Cluster, *commands: str) -> Daemon:
    """Runs each sacctmgr command, and has Slurm enforce associations. Returns slurmdbd."""
    data = cluster.folder / "mariadb"
    install = "mariadb-install-db --no-defaults --skip-test-db --innodb-log-file-size=8M"
    cluster.run(*install.split(), f"--datadir={data}", "--user=root", "--debug-no-sync")
    _start(cluster, "mariadb", [*MARIADB.split(), f"--datadir={data}", f"--socket={data}/s"], 3306)
    # slurmdbd would make it and connect again, which fails with MariaDB 11.8.9's client library.
    create = "create database slurm_acct_db"
    cluster.run("mariadb", "--no-defaults", f"--socket={data}/s", "--execute", create)

    conf: Path = cluster.etc / "slurm/slurmdbd.conf"
    conf.write_text(SLURMDBD_CONF.format(folder=cluster.folder))
    conf.chmod(0o600)
    os.chown(conf, USERS["slurm"], USERS["slurm"])
    slurmdbd = _start(cluster, "slurmdbd", ["slurmdbd", "-D"], 6819)

    cluster.slurmctld.stop(signal.SIGTERM)
    with (cluster.etc / "slurm/slurm.conf").open("a") as slurm_conf:
        slurm_conf.write(SLURM_CONF)
    for command in ("add cluster lab", *commands):
        cluster.run("sacctmgr", "-i", *command.split())
    # Newer releases keep the cluster's id there, which the database has just chosen anew.
    (cluster.folder / "spool/slurmctld/clustername").unlink(missing_ok=True)
    cluster.slurmctld.start()
    wait_until(lambda: set(cluster.node_states().values()) == {"idle"}, "the nodes to register")
    return slurmdbd

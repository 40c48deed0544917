"""slurmdbd on MariaDB, inside a private cluster."""

import os
import signal
from functools import partial
from pathlib import Path

from rig.cluster import Cluster
from rig.daemon import Daemon
from rig.mariadb import start_mariadb
from rig.sandbox import USERS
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


def start_accounting(cluster: Cluster, *commands: str) -> Daemon:
    """Runs each sacctmgr command, and has Slurm enforce associations. Returns slurmdbd."""
    # slurmdbd would make it and connect again, which fails with MariaDB 11.8.9's client library.
    start_mariadb(cluster, "create database slurm_acct_db", "--skip-grant-tables")

    conf: Path = cluster.etc / "slurm/slurmdbd.conf"
    conf.write_text(SLURMDBD_CONF.format(folder=cluster.folder))
    conf.chmod(0o600)
    os.chown(conf, USERS["slurm"], USERS["slurm"])
    slurmdbd = cluster.daemon("slurmdbd", ["slurmdbd", "-D"], partial(cluster.listens, 6819))
    slurmdbd.start()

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

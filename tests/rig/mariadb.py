"""Debian's MariaDB, inside a private cluster."""

from functools import partial

from rig.cluster import Cluster
from rig.daemon import Daemon

PORT = 3306
# Commits survive a kill of the process. No test cuts the machine's power.
OPTIONS = ["--no-defaults", "--user=root", "--innodb-log-file-size=8M", "--debug-no-sync"]


def client(cluster: Cluster, sql: str) -> list[str]:
    """The command that runs `sql` as root."""
    return ["mariadb", "--no-defaults", f"--socket={cluster.folder}/mariadb/s", "--execute", sql]


def start_mariadb(cluster: Cluster, sql: str, *more_options: str) -> Daemon:
    """Runs `sql` as root once it has started."""
    data = cluster.folder / "mariadb"
    # At its start, MariaDB deletes all temporary tables in its tmpdir, those of other tests too.
    (scratch := cluster.folder / "mariadb-tmp").mkdir()
    options = [*OPTIONS, f"--datadir={data}", f"--tmpdir={scratch}"]
    cluster.run("mariadb-install-db", *options, "--skip-test-db")
    options += ["--bind-address=127.0.0.1", "--skip-name-resolve", f"--socket={data}/s"]
    argv = ["mariadbd", *options, "--innodb-doublewrite=0", *more_options]
    daemon = cluster.daemon("mariadb", argv, partial(cluster.listens, PORT))
    daemon.start()
    cluster.run(*client(cluster, sql))
    return daemon

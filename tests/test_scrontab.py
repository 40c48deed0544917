"""scrontab cannot pass a plugin's options on, so they are refused there and never ignored."""

import shutil

import pytest

from rig import uniform_nodes
from rig.jobs import told

OPTIONS = ["--gpu-power-cap=400", "--gpu-power=400", "--gpu-power-profile=max-q"]
OPTIONS += ["--gpu-power-strict", "--gpu-power-pool=lab"]


@pytest.fixture
def cluster(start_cluster):
    return start_cluster(nodes=uniform_nodes(1), slurm_conf="ScronParameters=enable")


def submit(cluster, option):
    """Submits an entry with this option. Debian 12 has no scrontab, so there sbatch stands in."""
    if cluster.sandbox.path("/usr/bin/scrontab").exists():
        entry = f"#SCRON --gpus=1 {option}\n@yearly true\n"
        return cluster.run("scrontab", "-", stdin=entry, user="alice", check=False)
    stand_in = shutil.copy(cluster.sandbox.path("/usr/bin/sbatch"), cluster.work / "scrontab")
    return cluster.run(stand_in, "--hold", option, "--wrap=true", user="alice", check=False)


def test_each_option_is_refused_with_the_way_round(cluster):
    for option in OPTIONS:
        refused = submit(cluster, option)
        (line,) = told(refused.stderr)
        assert refused.returncode != 0
        assert f"scrontab cannot pass {option.partition('=')[0]} on" in line
        assert "srun" in line
    assert cluster.run("squeue", "-h", "-t", "all").stdout == ""


def test_an_entry_without_them_is_taken(cluster):
    taken = submit(cluster, "--job-name=plain")
    assert (taken.returncode, told(taken.stderr)) == (0, [])
    assert cluster.run("squeue", "-h", "-o", "%j").stdout == "plain\n"
    # scancel refuses a cron job.
    cluster.expect_clean = False

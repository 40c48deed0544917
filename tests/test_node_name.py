"""A machine finds its name in Slurm where that is not its host name."""

import json

from rig import Gpu, Node


def nvml_check(cluster):
    """doctor tries NVML only on a machine that it knows to be a GPU node."""
    answer = json.loads(cluster.run("gpupower", "doctor", "--json", check=False).stdout)
    return next(check["status"] for check in answer["checks"] if check["name"] == "nvml")


def test_the_running_slurmd_names_a_node_that_slurm_conf_does_not(start_cluster):
    cluster = start_cluster(nodes=[Node("n1", [Gpu(persistence=True)])])
    slurm_conf = cluster.etc / "slurm/slurm.conf"
    sound = slurm_conf.read_text()
    slurm_conf.write_text(sound.replace("NodeHostname=ctl", "NodeHostname=elsewhere"))
    assert nvml_check(cluster) == "ok"
    cluster.slurmd["n1"].stop()
    assert nvml_check(cluster) == "skipped"
    slurm_conf.write_text(sound.replace("NodeHostname=ctl", "NodeHostname=localhost"))
    assert nvml_check(cluster) == "ok"
    slurm_conf.write_text(sound)

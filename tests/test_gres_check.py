"""`gpupower gres check` on a live cluster."""

import json
import signal

from rig import Gpu, Node, wait_until

# Minor numbers in NVML's order, so that the order itself is no finding.
H100S = [Gpu("H100", minor=minor) for minor in range(4)]


def check(cluster, *options, **how):
    result = cluster.run("gpupower", "gres", "check", "--json", *options, check=False, **how)
    answer = json.loads(result.stdout)
    assert "findings" in answer, result.stderr
    assert result.returncode == any(it["severity"] == "error" for it in answer["findings"])
    return answer


def found(cluster, *options, **how):
    return {(it["kind"], it["nodes"]) for it in check(cluster, *options, **how)["findings"]}


def test_the_type_case_failure_is_named_patched_and_cured(start_cluster):
    cluster = start_cluster(
        nodes=[Node(name, H100S, gres="gpu:H100:4") for name in ("n1", "n2")],
        gres_conf="""
            NodeName=n1 Name=gpu Type=H100 File=/dev/nvidia[0-3]
            NodeName=n2 Name=gpu Type=h100 File=/dev/nvidia[0-3]
        """,
    )
    job = ["srun", "--immediate=5", "-w", "n2", "--gres=gpu:2", "printenv", "SLURM_STEP_GPUS"]
    failed = cluster.run(*job, user="alice", check=False)
    assert failed.returncode != 0
    if cluster.slurm_version < "23.11":
        assert "Invalid generic resource (gres) specification" in failed.stderr
        wait_until(lambda: ("leaked-gpus", "n2") in found(cluster), "the leak to show")
        assert cluster.node_states()["n2"] == "idle"
    else:
        assert cluster.node_states()["n2"] == "inval"

    cause = check(cluster)["findings"][0]
    assert (cause["severity"], cause["kind"], cause["nodes"]) == ("error", "type-case", "n2")
    assert (cause["file"], cause["line"]) == ("/etc/slurm/gres.conf", 3)
    assert "Type=H100" in cause["fix"]
    assert not found(cluster, "-n", "n1")

    patch = cluster.run("gpupower", "gres", "check", "--diff", check=False).stdout
    cluster.run("patch", "-d", "/etc/slurm", "-p1", stdin=patch)
    cluster.slurmd["n2"].restart(signal.SIGTERM)
    cluster.slurmctld.restart(signal.SIGTERM)

    def is_back():
        cluster.run("scontrol", "update", "NodeName=n2", "State=RESUME", check=False)
        return cluster.node_states()["n2"] == "idle"

    wait_until(is_back, "n2 to register again")
    assert cluster.run(*job, user="alice").stdout == "0,1\n"
    cluster.wait_idle()
    assert not found(cluster)


def test_a_busy_cluster_is_clean_for_any_user(start_cluster):
    cluster = start_cluster(nodes=[Node("n1", H100S)], agents=True)
    cluster.start_job("--gpus=3")
    answer = check(cluster, user="bob")
    assert (answer["findings"], answer["notes"]) == ([], [])
    assert cluster.slurm_version.startswith(answer["slurm_version"])


def test_reported_hardware_is_compared_with_the_files_and_the_peers(start_cluster):
    cluster = start_cluster(
        nodes=[
            Node("n1", H100S),
            Node("n2", H100S, driver="550.54.15"),
            Node("n3", [Gpu("H100")] * 4),
        ],
        agents=True,
    )
    expected = {("odd-node", "n2"), ("gpu-order", "n3")}
    wait_until(lambda: found(cluster) == expected, "the agents' reports to be judged")


def test_the_files_are_checked_while_the_server_is_down(start_cluster):
    cluster = start_cluster(nodes=[Node("n1", H100S, gres="gpu:h100:3")])
    cluster.server.kill()
    answer = check(cluster)
    assert [it["kind"] for it in answer["findings"]] == ["count"]
    assert "hardware was not checked" in answer["notes"][0]


def test_a_configless_node_uses_its_cached_files(start_cluster):
    cluster = start_cluster(nodes=[Node("n1", H100S, gres="gpu:h100:3")])
    (cluster.work / "bare.toml").touch()
    cluster.run("sh", "-ec", "mkdir -p /run/slurm; cp -r /etc/slurm /run/slurm/conf")
    (cluster.etc / "slurm/slurm.conf").rename(cluster.work / "slurm.conf")
    findings = check(cluster, "--config", "bare.toml")["findings"]
    (cluster.work / "slurm.conf").rename(cluster.etc / "slurm/slurm.conf")
    assert [it["file"] for it in findings] == ["/run/slurm/conf/slurm.conf"]

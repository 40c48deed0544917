"""`gpupower doctor` on a sound installation, and on one broken part at a time."""

import json

import pytest

from rig import Fault, Gpu, Node, wait_until

NODE = Node("n1", [Gpu(minor=0), Gpu(minor=1)])


def doctor(cluster, user="root"):
    """Each check's status, and all the findings' text."""
    result = cluster.run("gpupower", "doctor", "--json", user=user, check=False)
    answer = json.loads(result.stdout)
    findings = answer["findings"]
    assert result.returncode == any(it["severity"] == "error" for it in findings)
    assert all(it["fix"] for it in findings)
    statuses = {check["name"]: check["status"] for check in answer["checks"]}
    return statuses, "\n".join(f"{it['nodes']} {it['message']} {it['fix']}" for it in findings)


def test_a_sound_installation_passes_every_check(start_cluster):
    cluster = start_cluster(nodes=[NODE], agents=True)
    wait_until(lambda: doctor(cluster)[0]["agents"] == "ok", "the agent to report")
    names = ["config", "slurm", "plugin", "hooks", "munge", "server"]
    names += ["agents", "gpus", "topology", "budget", "queue", "pools", "nvml", "gres"]
    for user in ("root", "alice"):
        assert doctor(cluster, user) == (dict.fromkeys(names, "ok"), "")
    assert not cluster.gpus.writes()


def test_nodes_that_work_alone_need_no_server(start_cluster):
    cluster = start_cluster(nodes=[NODE], server=False)
    statuses, text = doctor(cluster)
    assert (statuses["nvml"], "Persistence mode is off" in text) == ("warning", True)
    for gpu in cluster.gpus.on("n1"):
        cluster.gpus.set("n1", gpu.index, persistence=True)
    cluster.gpus.remember("n1")
    statuses, text = doctor(cluster)
    assert (statuses["server"], statuses["nvml"], text) == ("skipped", "ok", "")


@pytest.mark.parametrize(
    ("setup", "check", "status", "says"),
    [
        ({"plugin": False}, "plugin", "error", "/libspank_gpupower.so config=/etc/gpupower"),
        ({"slurm_conf": "Epilog=/bin/true"}, "hooks", "error", "Epilog is /bin/true"),
        ({"slurm_conf": "PrologFlags=Alloc"}, "hooks", "error", "PrologFlags=Alloc,DeferBatch"),
        ({}, "agents", "warning", "n1 No agent"),
        ({"gpupower_toml": '[nvml]\nlibrary = "/gone.so"'}, "nvml", "error", "nvml.library"),
        ({"nodes": [Node("n1", [])]}, "gpus", "error", "No GPUs found"),
        ({"nodes": [Node("n1", gres="gpu:b200:2")]}, "gres", "warning", "gpu:b200:4"),
    ],
)
def test_a_faulty_setup_is_named_with_its_fix(start_cluster, setup, check, status, says):
    statuses, text = doctor(start_cluster(**{"nodes": [NODE], **setup}))
    assert statuses[check] == status
    assert says in text


def test_stopped_daemons_are_named(start_cluster):
    cluster = start_cluster(nodes=[NODE])
    cluster.server.kill()
    statuses, text = doctor(cluster)
    assert (statuses["munge"], statuses["server"]) == ("ok", "error")
    assert "Start gpupowerd" in text
    cluster.munged.stop()
    statuses, text = doctor(cluster)
    assert (statuses["munge"], statuses["server"]) == ("error", "skipped")
    cluster.munged.start()


def test_files_that_changed_under_a_running_cluster(start_cluster):
    cluster = start_cluster(nodes=[NODE])
    slurm_conf = cluster.etc / "slurm/slurm.conf"
    plugstack = cluster.etc / "slurm/plugstack.conf"
    sound = {path: path.read_text() for path in (slurm_conf, plugstack)}

    kept = [line for line in sound[slurm_conf].splitlines() if "Slurmctld=" not in line]
    slurm_conf.write_text("\n".join([*kept, f"PrologSlurmctld={cluster.hooks.program}\n"]))
    not_a_plugin = cluster.work / "libspank_gpupower.so"
    not_a_plugin.write_text("text")
    (cluster.etc / "slurm/plugins").mkdir()
    (cluster.etc / "slurm/plugins/power.conf").write_text(f"required {not_a_plugin}\n")
    plugstack.write_text("include /etc/slurm/plugins/*.conf\n")
    _, text = doctor(cluster)
    for path, contents in sound.items():
        path.write_text(contents)

    assert "EpilogSlurmctld is not set" in text
    assert "has not read this slurm.conf" in text
    assert "does not load on this Slurm" in text


def test_a_write_that_nvml_refused_is_reported(start_cluster):
    cluster = start_cluster(nodes=[NODE], agents=True)
    cluster.gpus.inject("n1", Fault.no_permission())
    cluster.start_job("--gpus=1", "--gpu-power-cap=500")
    wait_until(lambda: doctor(cluster)[0]["gpus"] == "error", "the node to report the refusal")
    assert "CAP_SYS_ADMIN" in doctor(cluster)[1]


def test_a_lost_gpu_is_reported(start_cluster):
    cluster = start_cluster(nodes=[NODE])
    cluster.gpus.inject("n1", Fault.lost_gpu(), gpu=1)
    statuses, text = doctor(cluster)
    assert statuses["nvml"] == "error"
    assert "GPU 1" in text

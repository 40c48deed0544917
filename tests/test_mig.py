"""`gpupower mig set`, on real Slurm and simulated GPUs."""

import json
import shutil
import signal
from pathlib import Path

from rig import Fault, Gpu, Hook, Library, Node, uniform_nodes, wait_until
from rig.gpus import when_free

PAIR = uniform_nodes(2, gpus=2, model="H100")
# The rig makes the partitions' device files where gres.conf speaks of them.
PAIR_GRES = "# nvidia-caps\nNodeName=n[1-2] Name=gpu Type=h100 File=/dev/nvidia[1,0]"
HALVES, WHOLE = [["3g.40gb"] * 2] * 2, [[], []]


def start(start_cluster, nodes=PAIR, toml="", **setup):
    toml += '\n[agent]\ninterval = "1s"'
    cluster = start_cluster(nodes=nodes, agents=True, gpupower_toml=toml, **setup)
    count = sum(len(node.gpus) for node in nodes)
    wait_until(lambda: len(cluster.gpupower("gpus")["gpus"]) == count, "the agents' reports")
    return cluster


def mig(cluster, line, stdin="", user="root"):
    return cluster.run("gpupower", "mig", *line.split(), stdin=stdin, user=user, check=False)


def results(answer):
    return {node["node"]: node["result"] for node in json.loads(answer.stdout)["nodes"]}


def layout(cluster, node):
    return [gpu.slices for gpu in cluster.gpus.on(node)]


def drained(cluster):
    lines = cluster.run("sinfo", "-hN", "-t", "drain", "-o", "%N %E").stdout.splitlines()
    return dict(line.split(" ", 1) for line in lines)


def drain(cluster, node, reason):
    cluster.run("scontrol", "update", f"NodeName={node}", "State=DRAIN", f"Reason={reason}")


def status(cluster):
    return cluster.run("gpupower", "status", check=False).stdout


def wait_finished(cluster):
    wait_until(lambda: '"finished"' in mig(cluster, "status --json").stdout, "the change to end")
    return mig(cluster, "status --json")


def adopt(cluster, lines):
    """Edits Slurm's files as the command says, and restarts Slurm."""
    places = [place.rsplit(":", 1) for place in lines["replaces"]]
    for name in ("slurm.conf", "gres.conf"):
        path = cluster.etc / "slurm" / name
        old = path.read_text().splitlines()
        gone = [int(line) - 1 for file, line in places if Path(file).name == name]
        kept = [line for at, line in enumerate(old) if at not in gone]
        kept[min(gone) : min(gone)] = lines[name.replace(".", "_")]
        path.write_text("\n".join(kept) + "\n")
    for daemon in cluster.slurmd.values():
        daemon.stop()
    cluster.slurmctld.restart(signal.SIGTERM)
    for daemon in cluster.slurmd.values():
        daemon.start()
    cluster.wait_registered()
    assert cluster.gpupower("gres", "check")["findings"] == []


def test_partitions_are_planned_made_used_restored_and_removed(start_cluster):
    cluster = start(start_cluster, gres_conf=PAIR_GRES)
    assert "permission denied" in mig(cluster, "set --count 2 --yes", user="alice").stderr
    assert "at most 7 partitions" in mig(cluster, "set --count 8 --yes").stderr
    assert "never reported" in mig(cluster, "set --count 2 -n n[1-3] --yes").stderr
    for answer in ("", "n\n"):
        declined = mig(cluster, "set --count 2", stdin=answer)
        assert (declined.returncode, "Go on? [y/N]" in declined.stderr) == (1, True)
        assert "n[1-2] 4 whole 2 partitions" in " ".join(declined.stdout.split())
    assert mig(cluster, "set --count 2 --dry-run").returncode == 0

    job = cluster.start_job("--nodelist=n2", "--gpus=1")
    cluster.gpupower("resource-group", "create", "--resource-group=lab", "--external-id=1")
    cluster.gpupower("assign", "--resource-group=lab", "--node=n1")
    refused = mig(cluster, "set --count 2 --yes")
    assert refused.returncode == 1
    assert f"job {job} of alice on n2; resource group lab on n1" in refused.stderr
    assert (cluster.gpus.writes(), drained(cluster)) == ([], {})
    cluster.gpupower("unassign", "--resource-group=lab")

    # Neither a job without GPUs nor one on another node is in the way.
    without_gpus = cluster.start_job("--nodelist=n1")
    done = mig(cluster, "set --count 2 -n n1", stdin="y\n")
    assert done.returncode == 0, done
    assert "n1: done: 2 GPUs, each 2 x 3g.40gb" in done.stdout
    assert (layout(cluster, "n1"), layout(cluster, "n2"), drained(cluster)) == (HALVES, WHOLE, {})
    assert [cluster.end_job(it) for it in (job, without_gpus)] == ["COMPLETED"] * 2
    lines = cluster.gpupower("mig", "status")["lines"]
    assert all(f"\n{line}\n" in done.stdout for line in lines["slurm_conf"] + lines["gres_conf"])
    adopt(cluster, lines)
    job = cluster.start_job("--gres=gpu:3g.40gb:1")
    assert cluster.gpupower("gpus", "--summary")["partitions"]["assigned"] == 1
    assert f"job {job} " in mig(cluster, "set --count 0 --yes").stderr
    cluster.end_job(job)

    # From the node's own file, from the server's copy, and by the command that runs before slurmd.
    cluster.server.kill()
    cluster.reboot("n1")
    wait_until(lambda: layout(cluster, "n1") == HALVES, "the layout from the node's file")
    cluster.server.start()
    cluster.agents["n1"].kill()
    shutil.rmtree(cluster.state / "n1")
    cluster.gpus.reboot("n1")
    cluster.agents["n1"].start()
    wait_until(lambda: layout(cluster, "n1") == HALVES, "the layout from the server")
    cluster.agents["n1"].kill()
    cluster.gpus.reboot("n1")
    cluster.run("gpupower-hook", "restore-mig", env={"SLURMD_NODENAME": "n1"})
    assert layout(cluster, "n1") == HALVES
    cluster.agents["n1"].start()

    assert mig(cluster, "set --count 7 --yes").returncode == 0
    assert layout(cluster, "n1") == layout(cluster, "n2") == [["1g.10gb"] * 7] * 2
    off = cluster.gpupower("mig", "set", "--count=0", "--yes", "--keep-drained")
    assert [gpu.mig for gpu in cluster.gpus.all()] == [False] * 4
    assert sorted(drained(cluster)) == ["n1", "n2"]
    cluster.run("scontrol", "update", "NodeName=n[1-2]", "State=RESUME")
    adopt(cluster, off["lines"])


def test_each_node_has_its_own_result_and_only_our_drain_is_undone(start_cluster):
    nodes = [*uniform_nodes(4, gpus=2, model="H100"), Node("n5", [Gpu("L40S")])]
    cluster = start(start_cluster, nodes)
    assert mig(cluster, "set --count 2 -n n2 --yes").returncode == 0
    drain(cluster, "n1", "new fans")
    cluster.gpus.inject("n2", Fault.error(999).on("CreateGpuInstance"), gpu=1, after=1, times=1)
    cluster.gpus.require_reset_for_mig("n3", 1)
    cluster.gpus.run_processes("n4", 1, 1)

    answer = mig(cluster, "set --count 3 --yes --json")
    assert answer.returncode == 1
    expected = {"n1": "done", "n2": "failed", "n3": "needs_reset", "n4": "failed", "n5": "skipped"}
    assert results(answer) == expected
    said = {node["node"]: node["message"] for node in json.loads(answer.stdout)["nodes"]}
    assert "The GPUs are as they were" in said["n2"]
    assert "nvidia-smi --gpu-reset -i 1" in said["n3"]
    assert "GPU 1 is in use by 1 program" in said["n4"]
    assert "unsupported model: NVIDIA L40S" in said["n5"]
    thirds = ["2g.20gb"] * 3
    layouts = [layout(cluster, node) for node in ("n1", "n2", "n3", "n4")]
    assert layouts == [[thirds] * 2, HALVES, [thirds, []], WHOLE]
    assert drained(cluster) == {"n1": "new fans"}

    wait_until(lambda: "GPU 1 needs a reset" in status(cluster), "the agent to report the wait")
    when_free(lambda: cluster.gpus.reset("n3", 1))
    wait_until(lambda: results(mig(cluster, "status --json"))["n3"] == "done", "n3 to catch up")
    assert layout(cluster, "n3") == [thirds] * 2
    assert "NodeName=n3 " in mig(cluster, "status").stdout
    cluster.run("scontrol", "update", "NodeName=n1", "State=RESUME")


def test_the_drain_holds_jobs_back_and_outlives_the_command_and_the_server(start_cluster):
    cluster = start(start_cluster)
    cluster.gpus.inject("n1", Fault.hang().on("CreateGpuInstance"))
    command = cluster.spawn("gpupower", "mig", "set", "--count=2", "--yes")
    wait_until(lambda: cluster.gpus.on("n1")[0].mig, "the agent to begin")
    assert all(why.startswith("gpupower: MIG") for why in drained(cluster).values())
    job = cluster.sbatch("--nodelist=n1", "--gpus=1")
    reason = ("squeue", "-h", "-j", str(job), "-o", "%T %r")
    wait_until(lambda: "None" not in cluster.run(*reason).stdout, "the scheduler's verdict")
    assert cluster.job_state(job) == "PENDING"
    assert "another change" in mig(cluster, "set --count 3 --yes").stderr
    cluster.gpupower("resource-group", "create", "--resource-group=lab", "--external-id=1")
    assign = cluster.run("gpupower", "assign", "--resource-group=lab", "--node=n1", check=False)
    assert "is being partitioned" in assign.stderr

    drain(cluster, "n2", "found a leak")
    command.kill()
    command.communicate()
    cluster.server.kill()
    cluster.agents["n1"].kill()
    cluster.gpus.clear_faults()
    cluster.server.start()
    cluster.agents["n1"].start()
    assert results(wait_finished(cluster)) == {"n1": "done", "n2": "done"}
    assert (layout(cluster, "n1"), drained(cluster)) == (HALVES, {"n2": "found a leak"})
    assert cluster.wait_job(job) == "COMPLETED"
    cluster.run("scontrol", "update", "NodeName=n2", "State=RESUME")


def test_a_job_that_slips_in_before_the_drain_stops_the_change(start_cluster):
    """The server's scontrol is the real one, behind a script that can hold or fail it."""
    scontrol = """#!/bin/sh
        case "$*" in *State=DRAIN*) : > $DIR/asked; until [ -e $DIR/go ]; do sleep 0.05; done;; esac
        case "$*" in *State=UNDRAIN*) [ -e $DIR/mended ] || { echo no contact; exit 1; };; esac
        exec /usr/bin/scontrol "$@"
    """
    cluster = start(start_cluster, PAIR[:1], '[slurm]\nbin_dir = "/etc/gated"', etc={"gated/x": ""})
    for name in ("sinfo", "squeue"):
        (cluster.etc / "gated" / name).symlink_to(f"/usr/bin/{name}")
    (cluster.etc / "gated/scontrol").write_text(scontrol.replace("$DIR", str(cluster.work)))
    (cluster.etc / "gated/scontrol").chmod(0o755)

    command = cluster.spawn("gpupower", "mig", "set", "--count=2", "--yes")
    wait_until((cluster.work / "asked").exists, "the server to drain")
    prolog = cluster.hooks.gate(Hook.PROLOG, "n1")
    job = cluster.sbatch("--gpus=1")
    prolog.wait_reached()
    (cluster.work / "go").touch()
    said, _ = command.communicate()
    assert command.returncode == 1
    assert f"refused while GPUs are assigned: job {job} of alice on n1" in said
    assert "keeps trying to resume them: scontrol failed: no contact" in said
    assert list(drained(cluster)) == ["n1"]
    (cluster.work / "mended").touch()
    wait_finished(cluster)
    assert (cluster.gpus.writes(), drained(cluster)) == ([], {})
    prolog.open()
    assert cluster.wait_job(job) == "COMPLETED"


def test_a_driver_without_the_calls_fails_cleanly(start_cluster):
    cluster = start(start_cluster, PAIR[:1], library=Library.NO_INSTANCE_CALLS)
    answer = mig(cluster, "set --count 2 --yes")
    assert (answer.returncode, "n1: FAILED: GPU 0: cannot create" in answer.stdout) == (1, True)
    assert [gpu.mig for gpu in cluster.gpus.all()] == [False, False]


def test_a_quarter_of_a_gpu_gets_all_the_sms_of_its_instance(start_cluster):
    cluster = start(start_cluster, uniform_nodes(1, gpus=1, model="H100"))
    assert mig(cluster, "set --count 4 --yes").returncode == 0
    assert cluster.gpus.on("n1")[0].slice_sms == [26] * 4


def test_a_mode_that_another_client_holds_up_costs_no_partitions(start_cluster):
    cluster = start(start_cluster, uniform_nodes(1, gpus=1, model="A100"))
    assert mig(cluster, "set --count 2 --yes").returncode == 0
    with cluster.gpus.attach("n1"):
        answer = mig(cluster, "set --count 0 --yes --json")
    assert (results(answer), "DCGM" in answer.stdout) == ({"n1": "failed"}, True)
    assert (layout(cluster, "n1"), drained(cluster)) == ([["3g.20gb"] * 2], {})


def test_a_node_that_is_left_without_devices_stays_drained(start_cluster):
    cluster = start(start_cluster)
    assert mig(cluster, "set --count 2 --yes").returncode == 0
    cluster.gpus.require_reset_for_mig("n1", 0)
    cluster.gpus.inject("n2", Fault.error(999).on("SetMigMode", "CreateGpuInstance"), gpu=1)
    answer = mig(cluster, "set --count 0 --yes --json")
    assert results(answer) == {"n1": "needs_reset", "n2": "failed"}
    assert (sorted(drained(cluster)), answer.stdout.count("State=RESUME")) == (["n1", "n2"], 2)
    when_free(lambda: cluster.gpus.reset("n1", 0))
    cluster.run("scontrol", "update", "NodeName=n[1-2]", "State=RESUME")

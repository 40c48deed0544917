"""What an ordinary user of the private cluster cannot do. test_munge.py covers the messages."""

import json
from contextlib import suppress

from rig import Hook, uniform_nodes, wait_until
from rig.jobs import report, srun
from rig.sandbox import USERS

CAP = ("--gpus=1", "--gpu-power-cap=400")
CAPPED = {("n1", 0): (400, "")}
TRACE = "Submit|Elapsed|ReqTRES\n100|30:00|gres/gpu=2\n"


def test_a_user_neither_reads_nor_changes_anothers_running_job(start_cluster):
    cluster = start_cluster(nodes=uniform_nodes(1, gpus=2), agents=True)
    who = cluster.work / "who"
    cluster.hooks.wrap(Hook.PROLOG_SLURMCTLD, f'id -un > {who}; exec "$HOOK"')
    job = cluster.start_job(*CAP, "--job-name=secret-name", "--account=secret-account")
    assert who.read_text() == "slurm\n"
    assert report(cluster, job, user="alice")["name"] == "secret-name"

    def as_bob(*command, **options):
        return cluster.run(*command, user="bob", check=False, **options)

    for change in (
        f"job {job}",
        f"job {job} --timeline",
        f"set --job {job} --cap 300",
        f"unset --job {job}",
        f"rg delete --resource-group slurm-{job}",
        "gpu-policy --node n1=300,300",
        "backup copy.db",
    ):
        assert as_bob("gpupower", *change.split()).returncode == 1, change
    for view in ("jobs", "report", "report --by account", "rg list", "gpus", "status", "events"):
        shown = as_bob("gpupower", *view.split(), "--json").stdout
        assert json.loads(shown)
        assert "secret" not in shown, view
        assert "alice" not in shown, view
    assert as_bob("grep", "-rls", "secret", cluster.state).stdout == ""
    assert as_bob("find", cluster.state, "-writable").stdout == ""

    forged = {"SLURM_JOB_ID": str(job), "SLURM_JOB_UID": str(USERS["alice"]), "SLURM_STEP_ID": "0"}
    forged |= {"SLURMD_NODENAME": "n1", "SLURM_JOB_GPUS": "0", "CUDA_VISIBLE_DEVICES": "0"}
    for hook in Hook:
        as_bob("gpupower-hook", env={**forged, "SLURM_SCRIPT_CONTEXT": hook.value})
    as_bob("gpupower-hook", "restore", env=forged)
    as_bob("gpupower-hook", "step", env={**forged, "SPANK_GPUPOWER_CAP": "300"})
    assert cluster.gpus.altered() == CAPPED

    # A step of his own that claims her GPU.
    step = "SLURM_STEP_GPUS=0 SLURM_JOB_GPUS=0 srun --gpu-power-cap=300 true"
    assert cluster.wait_job(cluster.sbatch("--gpus=1", script=step, user="bob")) == "COMPLETED"
    hers = cluster.gpus.by_minor("n1", 0).uuid
    limits = [it.new for it in cluster.gpus.writes() if (it.uuid, it.what) == (hers, "limit_w")]
    assert limits == [400]
    assert report(cluster, job)["state"] == "running"


def test_a_server_that_runs_as_slurm_user_is_believed(start_cluster):
    cluster = start_cluster(nodes=uniform_nodes(1))
    cluster.server.stop()
    own = cluster.work / "server"
    cluster.run("mkdir", own, user="slurm")
    config = (cluster.etc / "gpupower/gpupower.toml").read_text()
    (own / "config.toml").write_text(config.replace(str(cluster.state), str(own)))
    cluster.spawn("gpupowerd", "--config", own / "config.toml", user="slurm")
    wait_until(lambda: cluster.run("gpupower", "gpus", check=False).returncode == 0, "the server")
    ran = srun(cluster, *CAP)
    assert (ran.during, ran.status) == (CAPPED, 0)
    assert report(cluster, ran.job, user="alice")["state"] == "ended"
    assert not list(cluster.state.glob("n1/outbox/*"))


class Trap:
    """Alice's links to a folder of root's, which must stay as it is."""

    def __init__(self, cluster):
        self._cluster = cluster
        self.folder = cluster.folder / "precious"
        self.folder.mkdir()
        self.file = self.folder / "file"
        self.file.write_text("precious")

    def link(self, name, target):
        self._cluster.run("ln", "-sfn", target, name, user="alice")

    def check(self):
        assert [(it, it.read_text()) for it in self.folder.iterdir()] == [(self.file, "precious")]


def test_nothing_that_root_writes_follows_a_users_link(start_cluster):
    cluster = start_cluster(nodes=uniform_nodes(1))
    trap, state, work = Trap(cluster), cluster.state, cluster.work

    # The commands, in a folder that users share.
    (work / "trace").write_text(TRACE)
    trap.link("to-file", trap.file)
    trap.link("to-new-file", trap.folder / "new")
    trap.link("to-folder", trap.folder)
    (work / "roots-link").symlink_to("to-folder")
    plot = ("gpupower", "simulate", "--trace=trace", "--gpus=2", "--budget=70%", "--plot")
    for command in (("gpupower", "backup"), plot):
        for name in ("to-file", "to-new-file", "to-folder/new", "roots-link/new"):
            assert cluster.run(*command, name, check=False).returncode != 0, (command, name)
            trap.check()
        cluster.run(*command, f"plain-{command[1]}")
    assert cluster.run("gpupower", "manual", "pages", "to-folder", check=False).returncode == 1
    trap.check()

    # The hooks, the plugin and the agent, at a site that has left state_dir open to all.
    state.chmod(0o777)
    node = state / "n1"

    def run_jobs():
        step = ("srun", "--gpu-power-cap=300", "true")
        cluster.sbatch("--array=1", *CAP, script=" ".join(step))
        ran = srun(cluster, *CAP)
        assert (ran.status, ran.during) == (0, {})
        cluster.wait_idle()
        refusal = cluster.run("gpupower-hook", "agent", "--node", "n1", check=False)
        assert "alice" in refusal.stderr
        trap.check()

    trap.link(node, trap.folder)
    run_jobs()
    node.unlink()
    cluster.run("mkdir", node, user="alice")
    for name in ("lock", "pruned", "record.new", "found.new", "launcher.new", "gpus.new"):
        trap.link(node / name, trap.file)
    for name in ("jobs", "names", "told", "outbox"):
        trap.link(node / name, trap.folder)
    run_jobs()
    cluster.run("rm", "-r", node)

    # dcgm-exporter's folder.
    config = cluster.etc / "gpupower/gpupower.toml"
    config.write_text(f'{config.read_text()}\n[dcgm]\njob_mapping_dir = "{work}/mapping"\n')
    trap.link("mapping", trap.folder)
    assert srun(cluster, *CAP).during == CAPPED
    (work / "mapping").unlink()
    (work / "mapping").mkdir()
    (work / "mapping").chmod(0o777)
    for index in range(4):
        trap.link(f"mapping/{index}", trap.file)
    assert srun(cluster, *CAP).during == CAPPED
    trap.check()

    # The server.
    cluster.server.stop()
    for name in ("gpupowerd.db", "gpupowerd.lock", "gpupowerd.db-wal", "gpupowerd.db-shm"):
        for path in state.glob("gpupowerd.*"):
            path.unlink()
        for target in (trap.file, trap.folder / "new"):
            trap.link(state / name, target)
            # It may refuse to start, or replace the link.
            with suppress(RuntimeError):
                cluster.server.start()
                cluster.server.stop()
            trap.check()

    # The charts' database, which is opened with the first sample.
    for path in (*state.glob("gpupowerd.*"), *state.glob("charts-*")):
        path.unlink()
    trap.file.write_text("")
    trap.link(state / "charts-1.db", trap.file)
    cluster.server.start()
    refusal = "charts-1.db is a symbolic link of alice"
    wait_until(lambda: refusal in cluster.logs()["gpupowerd.log"], "the link to be refused")
    assert trap.file.read_text() == ""

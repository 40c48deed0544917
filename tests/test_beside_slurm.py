"""docs/slurm.md on real Slurm: a site's own prologs, some nodes only, configless, MPI, upgrades."""

import json
import re
import shutil
import signal
import tomllib

import pytest
import tomli_w

from rig import Gpu, Hook, Node, uniform_nodes, wait_until
from rig.budget import Budget, budget_setup
from rig.cluster import PRODUCT
from rig.daemon import Daemon
from rig.jobs import enforced, report, srun, told, wait_released
from rig.manual import section

CAPPED = ("--gpus=1", "--gpu-power-cap=500")
HOOK_LINE = re.compile(r"(?m)^(Pro|Epi)log(Slurmctld|Flags)?=.*\n")
# It logs its run, and fails where a test has asked it to.
SITE_SCRIPT = """#!/bin/sh
echo $SLURM_SCRIPT_CONTEXT >> {work}/site.log
[ ! -e {work}/fail-$SLURM_SCRIPT_CONTEXT ]
"""


def shown(cluster, heading):
    """The page's blocks under a heading, with the hook where this cluster has it."""
    program = str(cluster.hooks.program)
    return [
        it.text.replace("/usr/sbin/gpupower-hook", program) for it in section("slurm.md", heading)
    ]


def write_script(cluster, name, text):
    path = cluster.etc / "slurm" / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def use_hooks(cluster, lines):
    conf = cluster.etc / "slurm/slurm.conf"
    conf.write_text(HOOK_LINE.sub("", conf.read_text()) + lines)
    restart_slurm(cluster)


def restart_slurm(cluster):
    for daemon in (cluster.slurmctld, *cluster.slurmd.values()):
        daemon.restart(signal.SIGTERM)
    cluster.wait_registered()


def doctor(cluster, *on):
    answer = cluster.run(*on, "gpupower", "doctor", "--json", check=False).stdout
    return {check["name"]: check["status"] for check in json.loads(answer)["checks"]}


def hiding(*folders):
    """The start of a command that runs as on a machine where these folders are empty."""
    mounts = "".join(f"mount -t tmpfs none {folder}; " for folder in folders)
    return [
        "unshare",
        "--mount",
        "--propagation=unchanged",
        "sh",
        "-ec",
        f'{mounts}exec "$@"',
        "sh",
    ]


def start_instead(cluster, daemon, *argv, **env):
    if daemon.running:
        daemon.stop()

    def spawn(log):
        full = {"PATH": f"{cluster.folder}/bin:/usr/sbin:/usr/bin", **env}
        return cluster.sandbox.spawn(
            argv, user="root", env=full, cwd=cluster.work, stdout=log, stderr=log
        )

    started = Daemon(daemon.log, spawn, lambda: True)
    started.start()
    return started


def restart_slurmd(cluster, node, *argv):
    log = cluster.folder / f"log/slurmd-{node}.log"
    starts = log.read_text().count("slurmd started on")
    cluster.slurmd[node] = start_instead(cluster, cluster.slurmd[node], *argv)
    wait_until(lambda: log.read_text().count("slurmd started on") > starts, "slurmd to start")
    cluster.wait_registered()


def set_up(cluster, *options):
    """Applies the patch of `gpupower setup` as a root with a tight umask would."""
    printed = cluster.gpupower("setup", *options)
    patch = f"umask 077; patch -p1 -d {printed['apply_in']}"
    cluster.run("sh", "-c", patch, stdin=printed["patch"])
    restart_slurm(cluster)
    assert cluster.gpupower("setup", *options)["findings"] == []
    return printed["patch"]


def own_scripts(_cluster):
    lines = "".join(f"{hook.key}=/etc/slurm/site-{hook.value[:6]}\n" for hook in Hook)
    return lines + "prologflags=Serial # ours"


def wildcards(cluster):
    for kind in ("prolog", "epilog"):
        write_script(cluster, f"{kind}.d/50-site", SITE_SCRIPT.format(work=cluster.work))
    return re.sub(r"(?m)^(Prolog|Epilog)=(.*)site-(.*)", r"\1=\2\3.d/*", own_scripts(cluster))


def appended_lines(cluster):
    """What 0.1.0's manual did, and what turns the site's own scripts off before 24.05."""
    ours = "".join(f"\n{hook.key}={cluster.hooks.program}" for hook in Hook)
    return own_scripts(cluster) + ours


@pytest.mark.parametrize("arrange", [own_scripts, wildcards, appended_lines])
def test_setup_puts_our_hooks_beside_a_site_s_own(start_cluster, arrange):
    cluster = start_cluster(nodes=uniform_nodes(1), plugin=False)
    (cluster.etc / "slurm/plugstack.conf").unlink()
    log = cluster.work / "site.log"
    log.touch()
    log.chmod(0o666)
    for name in ("site-prolog", "site-epilog"):
        write_script(cluster, name, SITE_SCRIPT.format(work=cluster.work))
    use_hooks(cluster, arrange(cluster))
    before = {path: path.read_text() for path in cluster.etc.glob("slurm/*.conf")}
    assert doctor(cluster)["hooks"] == "error"
    cluster.run("gpupower", "setup")
    assert {path: path.read_text() for path in cluster.etc.glob("slurm/*.conf")} == before
    patch = set_up(cluster)
    assert "+prologflags=Serial,Alloc,DeferBatch # ours" in patch
    assert ("+#!/bin/sh" in patch) == (cluster.slurm_version < "24.05")

    assert doctor(cluster)["hooks"] == "ok"
    assert srun(cluster, *CAPPED).during == {("n1", 0): (500, "")}
    wait_released(cluster)
    wait_until(
        lambda: sorted(log.read_text().split()) == sorted(it.value for it in Hook), "the log"
    )

    # Either side's refusal stops a job.
    assert srun(cluster, *CAPPED, "--gpu-power-pool=absent").during is None
    (cluster.work / "fail-prolog_slurmctld").touch()
    assert srun(cluster, *CAPPED).during is None
    (cluster.work / "fail-prolog_slurmctld").unlink()

    if arrange is appended_lines and cluster.slurm_version >= "24.05":
        return  # The site has put its Epilog first.
    # The site's Epilog drains the node, and the GPUs are put back all the same.
    (cluster.work / "fail-epilog_slurmd").touch()
    assert srun(cluster, *CAPPED).during
    wait_until(lambda: cluster.node_states()["n1"].startswith("drain"), "the site's drain")
    assert not cluster.gpus.altered()
    cluster.run("scontrol", "update", "nodename=n1", "state=resume")


def test_setup_prints_no_patch_that_would_stop_slurm(start_cluster):
    cluster = start_cluster(nodes=uniform_nodes(1), plugin=False)
    write_script(cluster, "site", "#!/bin/sh\ntrue # One day, call gpupower-hook here.\n")
    use_hooks(cluster, "Prolog=/etc/slurm/site\nPartitionName=last Nodes=ALL \\\n")
    set_up(cluster)
    assert srun(cluster, *CAPPED).during == {("n1", 0): (500, "")}
    wait_released(cluster)

    shown = cluster.run("scontrol", "show", "config").stdout
    plugins = re.search(r"(?m)^PluginDir += (\S+)", shown)[1]
    copy = f"cp -s {plugins}/* /etc/slurm/plugins; rm /etc/slurm/plugins/job_submit_lua.so"
    cluster.run("sh", "-ec", f"mkdir /etc/slurm/plugins; {copy}")
    conf = cluster.etc / "slurm/slurm.conf"
    conf.write_text(f"{conf.read_text()}\nPluginDir=/etc/slurm/plugins\n")
    restart_slurm(cluster)
    refused = cluster.run("gpupower", "setup", "--queue", check=False)
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "built with Lua" in refused.stderr


def test_setup_offers_no_patch_to_a_slurm_that_is_too_old(start_cluster):
    old = 'slurm.bin_dir = "/etc/slurm/old"'
    cluster = start_cluster(nodes=uniform_nodes(1), plugin=False, server=False, gpupower_toml=old)
    for name in ("scontrol", "sinfo"):
        script = f'#!/bin/sh\n/usr/bin/{name} "$@" | sed s/{cluster.slurm_version}/21.08/'
        write_script(cluster, f"old/{name}", script)
    refused = cluster.run("gpupower", "setup", check=False)
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "needs 22.05 or newer" in refused.stderr


def test_setup_passes_on_a_config_that_is_in_another_place(start_cluster):
    cluster = start_cluster(nodes=uniform_nodes(1), plugin=False, server=False)
    use_hooks(cluster, "")
    config = cluster.etc / "gpupower/site's.toml"
    config.write_text((cluster.etc / "gpupower/gpupower.toml").read_text())
    (cluster.etc / "gpupower/gpupower.toml").write_text('[nvml]\nlibrary = "/gone.so"')
    set_up(cluster, "--config", "/etc/gpupower/site's.toml")
    ran = srun(cluster, *CAPPED)
    assert (ran.during, ran.told) == ({("n1", 0): (500, "")}, ["n1: 1 GPU at 500 W"])


def test_a_node_without_gpupower_runs_jobs_beside_one_with_it(cluster):
    write_script(cluster, "if-installed", shown(cluster, "On some nodes only")[0])
    plugstack = cluster.etc / "slurm/plugstack.conf"
    plugstack.write_text(plugstack.read_text().replace("required", "optional"))
    programs = {True: "/etc/slurm/if-installed", False: cluster.hooks.program}
    use_hooks(
        cluster,
        "".join(f"{hook.key}={programs[hook.on_node]}\n" for hook in Hook)
        + "PrologFlags=Alloc,DeferBatch",
    )
    restart_slurmd(cluster, "n2", *hiding(cluster.folder / "bin"), "slurmd", "-D", "-N", "n2")

    ran = srun(cluster, "-N2", "--gres=gpu:1", "--gpu-power-cap=500")
    assert (ran.status, ran.during) == (0, {("n1", 0): (500, "")})
    ran = srun(cluster, "--nodelist=n2", *CAPPED)
    assert (ran.status, ran.during, ran.told) == (0, {}, [])
    wait_released(cluster)


def test_configless_slurm(start_cluster):
    # Slurm's GPU 0 is /dev/nvidia2, which only the gres.conf that slurmd fetched can tell.
    cluster = start_cluster(
        nodes=[Node("n1", [Gpu(minor=minor) for minor in range(3)], gres="gpu:b200:1")],
        gres_conf="NodeName=n1 Name=gpu Type=b200 File=/dev/nvidia2",
        slurm_conf="SlurmctldParameters=enable_configless",
        plugin=False,
    )
    use_hooks(cluster, "")
    assert "Copy" not in set_up(cluster)
    config_file = cluster.etc / "gpupower/gpupower.toml"
    config = tomllib.loads(config_file.read_text())
    del config["slurm"]
    config_file.write_text(tomli_w.dumps(config))
    cluster.server.restart()
    node = hiding("/etc/slurm")
    restart_slurmd(cluster, "n1", *node, "slurmd", "-D", "-N", "n1", "--conf-server=ctl")
    agent = (*node, "gpupower-hook", "agent")
    start_instead(cluster, cluster.agents["n1"], *agent, SLURMD_NODENAME="n1")
    wait_until(lambda: doctor(cluster, *node)["agents"] == "ok", "the agent to report")
    assert not {"error", "skipped"} & set(doctor(cluster, *node).values())

    assert "on the controller" in cluster.run(*node, "gpupower", "setup", check=False).stderr

    login = [*hiding("/etc/slurm", "/run/slurm"), "env", "SLURM_CONF_SERVER=ctl"]
    for job, machine in enumerate((node, login), 1):
        step = "srun --gpu-power-cap=400 true"
        cluster.run(*machine, "sbatch", "--wait", *CAPPED, f"--wrap={step}")
        assert told(cluster.output(job)) == ["n1: 1 GPU at 500 W", "n1: step 0: 1 GPU at 400 W"]
        cluster.wait_job(job)
        assert "500 W" in cluster.run(*machine, "gpupower", "job", str(job)).stdout
    assert {write.uuid for write in cluster.gpus.writes()} == {cluster.gpus.by_minor("n1", 2).uuid}


# Each rank joins Slurm's PMI server and passes a barrier, as MPI_Init does.
RANK = """
for request in "init pmi_version=1 pmi_subversion=1" barrier_in; do
    echo "cmd=$request" >&$PMI_FD
    read -r reply <&$PMI_FD
done
echo "$reply" > rank-$PMI_RANK
until [ -e go ]; do sleep 0.05; done
echo cmd=finalize >&$PMI_FD
read -r reply <&$PMI_FD
"""


def test_an_mpi_step_runs_under_its_own_options(cluster):
    (cluster.work / "rank").write_text(RANK)
    job = cluster.sbatch(
        "-N2",
        "--ntasks-per-node=2",
        "--gres=gpu:2",
        "--gpu-power-cap=600",
        script="srun --mpi=pmi2 --gpu-power-cap=400 bash rank",
    )
    for rank in range(4):
        assert "cmd=barrier_out" in cluster.wait_file(f"rank-{rank}")
    assert cluster.gpus.altered() == {(n, m): (400, "") for n in ("n1", "n2") for m in (0, 1)}
    (cluster.work / "go").touch()
    assert cluster.wait_job(job) == "COMPLETED"
    assert told(cluster.output(job)) == ["n1: 2 GPUs at 600 W", "n1: step 0: 2 GPUs at 400 W"]


def test_gpupower_is_replaced_under_a_running_job_and_step(start_cluster):
    cluster = start_cluster(**budget_setup())
    budget = Budget(cluster)
    job = budget.start_job("n1", "--gpu-power-cap=700")
    step = ("srun", f"--jobid={job}", "--gpu-power-cap=600")
    running = cluster.spawn(*step, "cat", user="alice")
    budget.settles(n1=600)

    writes = len(cluster.gpus.writes())
    for name in PRODUCT:
        old = cluster.folder / "bin" / name
        shutil.copy(old, old.with_name("new")).replace(old)
    for daemon in (cluster.server, *cluster.agents.values()):
        daemon.restart(signal.SIGTERM)
    budget.wait_status(lambda status: status["healthy"], "the agents to be back")
    assert len(cluster.gpus.writes()) == writes

    running.communicate()
    budget.settles(n1=700)
    assert "600 W" in cluster.run(*step, "true", user="alice").stderr
    budget.settles(n1=700)
    assert cluster.end_job(job) == "COMPLETED"
    budget.settles(n1=200)
    assert enforced(cluster, job) == [("n1", 700, "")] * 2
    assert report(cluster, job)["energy_j"] > 0

"""`--gpu-power-slowdown` on real Slurm. The GPUs and their work are simulated and made up."""

from rig import Fault, uniform_nodes, wait_until
from rig.jobs import closing, report, srun, told

NODES = uniform_nodes(2, gpus=1, model="H100")
QUICK = '[agent]\ninterval = "300ms"\n'
SLOWDOWN = "--gpu-power-slowdown=5%"


def give_work(cluster, node, knee, demand_w=500):
    work = {"knee": knee, "memory": 0.7, "pipes": 0.2}
    cluster.gpus.set(node, 0, demand_w=demand_w, work=work)


def ceilings(cluster):
    return [gpu.ceiling_mhz for gpu in cluster.gpus.all()]


def settled(cluster, job):
    """Waits until the job's GPUs hold the ceiling that its search has found."""

    def found():
        saving = report(cluster, job)["saving"]
        return saving and saving["outcome"] == "settled" and saving["ceiling_mhz"]

    ceiling = wait_until(found, "the search to settle")
    wait_until(lambda: ceiling in ceilings(cluster), "the ceiling")
    return ceiling


def test_a_job_s_nodes_move_together_and_it_is_told_the_saving(start_cluster):
    cluster = start_cluster(nodes=NODES, agents=True, gpupower_toml=QUICK)
    give_work(cluster, "n1", knee=0.7)
    give_work(cluster, "n2", knee=0.85)
    job = cluster.start_job("-N2", "--gres=gpu:1", SLOWDOWN)
    ceiling = settled(cluster, job)
    wait_until(lambda: ceilings(cluster) == [ceiling] * 2, "both nodes to follow")
    assert all(gpu.speed >= 0.95 and gpu.draw_w < 420 for gpu in cluster.gpus.all())

    cluster.end_job(job)
    wait_until(lambda: ceilings(cluster) == [None] * 2, "the ceilings to go")
    line = closing(cluster.output(job))
    assert f"held at {ceiling} MHz at most, with an estimated saving of" in line
    saving = report(cluster, job)["saving"]
    assert saving["estimated_saving_pct"] > 3
    assert saving["estimated_slowdown_pct"] <= 5


def test_without_a_server_the_agent_searches_and_no_crash_leaves_a_ceiling(start_cluster):
    bundle = '[bundles.Thrifty]\ntarget = "100%"\nfloor = "50%"\nslowdown = "5%"\n'
    cluster = start_cluster(nodes=NODES, agents=True, server=False, gpupower_toml=QUICK + bundle)
    jobs = {}
    for node in cluster.nodes:
        # Without it, the driver would drop the ceiling with its last client.
        cluster.gpus.set(node, 0, persistence=True)
        cluster.gpus.remember(node)
        give_work(cluster, node, knee=0.7)
        jobs[node] = cluster.start_job(f"-w{node}", "--gpus=1", "--gpu-power-bundle=Thrifty")
    for job in jobs.values():
        settled(cluster, job)

    for agent in cluster.agents.values():
        agent.kill()
    assert all(ceilings(cluster))
    cluster.end_job(jobs["n1"])
    wait_until(lambda: ceilings(cluster)[0] is None, "the Epilog to lift the ceiling")
    cluster.run("gpupower", "restore", "-n", "n2")
    assert ceilings(cluster) == [None] * 2
    cluster.end_job(jobs["n2"])


def test_freed_watts_go_to_others_and_a_job_s_own_clocks_come_first(start_cluster):
    rack = (
        '[[domain]]\nname = "rack"\nlimit = 1100\n[[nodes]]\nnames = "n[1-2]"\nparents = ["rack"]'
    )
    cluster = start_cluster(nodes=NODES, agents=True, topology=rack, gpupower_toml=QUICK)
    give_work(cluster, "n1", knee=0.7)
    hungry = cluster.start_job("-wn2", "--gpus=1")
    saver = cluster.start_job("-wn1", "--gpus=1", SLOWDOWN)
    settled(cluster, saver)
    wait_until(lambda: cluster.gpus.on("n2")[0].limit_w > 650, "the other job to gain")
    assert cluster.gpus.on("n1")[0].speed >= 0.95

    step = ["srun", f"--jobid={saver}", "--overlap", "--gpu-freq=high", "true"]
    cluster.run(*step, user="alice")
    assert ceilings(cluster) == [None] * 2
    wait_until(lambda: "--gpu-freq" in str(report(cluster, saver)), "the job to be told")
    for job in (hungry, saver):
        cluster.end_job(job)


def test_a_ceiling_outlasts_neither_the_cut_that_it_was_found_under_nor_its_agent(start_cluster):
    rack = '[[domain]]\nname = "rack"\nlimit = 700\n[[nodes]]\nnames = "n1"\nparents = ["rack"]'
    cluster = start_cluster(nodes=NODES[:1], agents=True, topology=rack, gpupower_toml=QUICK)
    give_work(cluster, "n1", knee=1.0, demand_w=680)
    wait_until(lambda: cluster.run("gpupower", "status", check=False).returncode == 0, "the agent")
    cluster.gpupower("domain", "set", "rack", "--limit", "360W")
    job = cluster.start_job("--gpus=1", SLOWDOWN)
    low = settled(cluster, job)
    cluster.gpupower("domain", "reset", "rack")
    wait_until(lambda: report(cluster, job)["saving"]["ceiling_mhz"] != low, "a new search")
    settled(cluster, job)
    assert cluster.gpus.on("n1")[0].speed >= 0.94

    cluster.agents["n1"].stop()
    assert ceilings(cluster) == [None]
    cluster.agents["n1"].start()
    wait_until(lambda: ceilings(cluster) != [None], "the search to go on")
    cluster.end_job(job)


def test_each_part_s_saving_counts_and_a_ceiling_that_is_stuck_is_told(start_cluster):
    cluster = start_cluster(nodes=NODES, agents=True, gpupower_toml=QUICK)
    give_work(cluster, "n2", knee=0.7)
    script = ["sh", "-c", "until [ -e go ]; do sleep 0.1; done"]
    parts = ["-wn1", ":", "-wn2", "--gpus=1", SLOWDOWN]
    running = cluster.spawn("srun", *parts, *script, "--gpu-fraction=0.5", user="alice")
    wait_until(lambda: any(ceilings(cluster)), "the first probe")
    ceiling = settled(cluster, 1)
    cluster.gpus.inject("n2", Fault.error(999).on("ResetGpuLockedClocks"))
    (cluster.work / "go").touch()
    running.wait()
    assert f"held at {ceiling} MHz at most" in running.communicate()[1]
    cluster.wait_idle()

    assert "failed to lift a ceiling" in str(srun(cluster, "-wn2", "--gpus=1").told)
    assert srun(cluster, "-wn2", "--gpus=1", "--gpu-power-strict").status != 0
    cluster.gpus.clear_faults()
    wait_until(lambda: ceilings(cluster) == [None] * 2, "the ceiling to go")


def test_without_an_agent_the_job_is_told_that_the_option_does_nothing(start_cluster):
    cluster = start_cluster(nodes=NODES)
    ran = cluster.run("srun", "--gpus=1", SLOWDOWN, "true", user="alice")
    assert "does nothing, because this node runs no gpupower agent" in str(told(ran.stderr))
    refused = cluster.run("srun", "--gpus=1", "--gpu-power-slowdown=lots", "true", check=False)
    assert "write a percentage from 1% to 50%" in refused.stderr

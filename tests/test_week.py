"""A site's week on real Slurm, from one command on. The GPUs and the meter are simulated."""

from rig import uniform_nodes, wait_until
from rig.budget import Budget, budget_setup, one_rack
from rig.meters import Meter, with_meter
from rig.queue import set_up_queue, submit, wait_for_licence
from rig.replay import overloads

FLOOR_W = 500


def rack(limit_w):
    return one_rack(limit_w, "n[1-4]")


def in_state(cluster, state):
    return [int(it) for it in cluster.run("squeue", "-h", "-t", state, "-o", "%A").stdout.split()]


def running(cluster):
    return in_state(cluster, "RUNNING")


def test_a_site_s_week(start_cluster):
    setup = budget_setup(idle_w=None, server='lower_deadline = "2s"', nodes=uniform_nodes(4, 2))
    cluster = start_cluster(**with_meter(setup | {"topology": None}, "cluster", 900))
    budget = Budget(cluster, idle_w=1000, topology=rack(3800))
    meter = Meter(cluster, "cluster")
    for node in cluster.nodes:
        for gpu in (0, 1):
            cluster.gpus.set(node, gpu, demand_w=200)

    def turn_over(expected):
        """Ends the running jobs. As many start as have their floors, and the others wait."""
        old = running(cluster)
        for job in old:
            cluster.end_job(job)
        wait_until(lambda: len(running(cluster)) == expected, f"{expected} jobs to run")
        wait_for_licence(cluster, min(in_state(cluster, "PENDING")))
        new = running(cluster)
        assert len(new) == expected
        for job in new:
            first = wait_until(lambda job=job: budget.do(f"job {job} --timeline")["gpus"], "Prolog")
            assert not any(gpu["starved"] for gpu in first)
            wait_until(lambda job=job: budget.timeline(job)[-1][0] >= FLOOR_W, "its floor")
        budget.check_raises()

    def offered():
        return budget.status()["queue"]["offered_w"]

    with meter.following(400):
        # The base loads and the GPUs' minimum take 2000 W, and each job's floors 600 W more.
        budget.do("budget set 3.8kW --base-load 100W")
        set_up_queue(cluster)
        for _ in range(20):
            submit(cluster, "--gres=gpu:2", "--time=5")
        wait_until(lambda: len(running(cluster)) == 3, "the first jobs")
        turn_over(3)

        cut = budget.do("domain set cluster --limit 3200W --at +8s --for 1h --every day")
        budget.wait_status(lambda status: status["domains"][0]["limit_w"] == 3200, "the cut")
        since = len(cluster.gpus.events())
        assert 400 + sum(sum(budget.limits(node)) for node in cluster.nodes) <= 3200
        turn_over(2)
        assert not overloads(cluster.gpus.events(), rack(3200), since=since)
        budget.do(f"domain reset cluster --cut {cut['cut_id']}")
        turn_over(3)

        # Making room for 1600 W more on one node leaves no job its floors.
        cluster.run("scontrol", "update", "node=n4", "state=drain", "reason=burn-in")
        budget.do("maintenance start -n n4")
        turn_over(0)
        wait_until(lambda: not cluster.gpus.has_clients("n4"), "the agent to let go")
        budget.has(n4=1000)
        budget.do("maintenance end -n n4")
        cluster.run("scontrol", "update", "node=n4", "state=resume")
        wait_until(lambda: len(running(cluster)) == 3, "jobs to start again")

        meter.other_w = 1500
        wait_until(lambda: offered() <= 700, "the meter to tighten the budget")
        wait_until(lambda: "watts-" in cluster.run("sinfo", "-T").stdout, "its reservation")
        turn_over(1)
    budget.do("budget unset")

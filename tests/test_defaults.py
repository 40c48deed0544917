"""The settings of a job that gives no option: from variables, its partition and its node."""

from rig import uniform_nodes
from rig.budget import Budget, budget_setup, one_rack
from rig.jobs import enforced, report, srun

SITE = """
[bundles.Night]
target = "60%"
floor = "60%"
[defaults.partition.urgent]
bundle = "Night"
pool = "small"
"""
ONE = "--gres=gpu:1"


def limit(cluster, job):
    return enforced(cluster, job)[0][1]


def test_variables_rank_between_the_script_and_the_command_line(start_cluster):
    cluster = start_cluster(nodes=uniform_nodes(1), gpupower_toml=SITE)
    env = {
        "SBATCH_GPU_POWER_CAP": "400",
        "SALLOC_GPU_POWER_PROFILE": "max-q",
        "SLURM_GPU_POWER_BUNDLE": "night",
        "SBATCH_GPU_POWER_STRICT": "no",
    }
    script = "#!/bin/sh\n#SBATCH --gpu-power-cap=300\ntrue\n"
    for options, expected in [([], 400), (["--gpu-power-cap=500"], 500)]:
        command = ["sbatch", "--parsable", ONE, *options]
        job = int(cluster.run(*command, stdin=script, env=env, user="alice").stdout)
        cluster.wait_job(job)
        assert (limit(cluster, job), report(cluster, job)["strict"]) == (expected, False)
    assert limit(cluster, srun(cluster, ONE, env=env).job) == 600
    command = ["salloc", ONE, "sh", "-c", "echo $SLURM_JOB_ID"]
    job = int(cluster.run(*command, env=env, user="alice").stdout)
    cluster.wait_job(job)
    assert limit(cluster, job) == 850

    def submit(*options, **env):
        return cluster.run("sbatch", ONE, *options, "--wrap=true", env=env, check=False)

    wrong = submit(SBATCH_GPU_POWER_CAP="lots")
    assert wrong.returncode
    assert "the variable SBATCH_GPU_POWER_CAP is wrong" in wrong.stderr
    wrong = submit("--gpu-power-bundle=Nite")
    assert wrong.returncode
    assert "there is no bundle 'Nite'; choose from MaxP, MaxQ, MaxLPS, Night" in wrong.stderr

    typo = submit("--parsable", "--gpu-power-pool=typo")
    assert "there is no pool 'typo', so this job will be refused" in typo.stderr
    assert cluster.wait_job(int(typo.stdout)) == "CANCELLED"
    shown = cluster.run("scontrol", "show", "job", typo.stdout.strip()).stdout
    assert "AdminComment=gpupower refused this job: there is no pool typo" in shown


def test_a_partition_s_and_a_node_s_defaults_yield_to_the_job(start_cluster):
    setup = budget_setup(one_rack(9000))
    cluster = start_cluster(**setup | {"gpupower_toml": setup["gpupower_toml"] + SITE})
    budget = Budget(cluster, is_healthy=False)
    assert "names the pool 'small', which does not exist" in budget.refused("status")
    budget.do("pool create small")

    ran = report(cluster, srun(cluster, ONE, "-purgent").job)
    assert (ran["pool"], ran["bundle"], ran["gpus"][0]["limit_w"]) == ("small", "Night", 600)
    assert limit(cluster, srun(cluster, ONE, "-purgent", "--gpu-power-profile=max-q").job) == 850

    budget.do("set -n n1 --profile max-q")
    plain = srun(cluster, ONE, "-wn1")
    assert plain.told == ["n1: 1 GPU at 850 W with MAX_Q"]
    for option, expected in [("--gpu-power-profile=max-p", 1000), ("--gpu-power-cap=900", 900)]:
        ran = srun(cluster, ONE, "-wn1", option, "--gpu-power-strict")
        assert (ran.status, limit(cluster, ran.job)) == (0, expected)
    rows = budget.do("report --by profile,cap")["rows"]
    assert [(row["name"], row.get("second_name"), row["jobs"]) for row in rows] == [
        ("MAX_P", None, 1),
        ("MAX_Q", "900W", 1),
        ("MAX_Q", None, 2),
        (None, None, 1),
    ]
    assert srun(cluster, ONE, "-wn1", "--gpu-power-bundle=MaxP").told == ["n1: 1 GPU at 1000 W"]
    budget.do("unset -n n1")
    budget.check_raises()

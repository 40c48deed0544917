"""From what a user types to the GPUs, on real Slurm with simulated GPUs."""

import re

import pytest

from rig import Hook, uniform_nodes
from rig.jobs import enforced, groups, report, srun, told

MAX_Q = "--gpu-power-profile=max-q"
COMMANDS = ("srun", "sbatch", "salloc")


def submit(cluster, command, *options):
    program = ["--wrap=true"] if command == "sbatch" else ["true"]
    return cluster.run(command, "--gpus=1", *options, *program, user="alice", check=False)


def limits(cluster, *jobs):
    return [[limit for _, limit, _ in enforced(cluster, job)] for job in jobs]


def test_the_main_job_gets_its_profiles_on_both_nodes_and_one_line(start_either):
    cluster = start_either()
    profile = "--gpu-power-profile=max-q,llm-training"
    ran = srun(cluster, "-N2", "-n4", "--gres=gpu:2", profile)
    both = (850, "MAX_Q,LLM_TRAINING")
    assert ran.during == {(node, minor): both for node in cluster.nodes for minor in (0, 1)}
    assert (ran.status, ran.told) == (0, ["n1: 2 GPUs at 850 W with MAX_Q,LLM_TRAINING"])
    assert enforced(cluster, ran.job) == [("n1", *both)] * 2 + [("n2", *both)] * 2
    assert cluster.gpus.changes(["limit_w", "requested_profiles", "persistence"]) == []


def test_a_job_that_asks_for_nothing_is_measured_and_left_alone(start_either):
    cluster = start_either()
    ran = srun(cluster, "-N2", "--gres=gpu:1")
    assert (ran.status, ran.stderr, cluster.gpus.writes()) == (0, "", [])
    assert enforced(cluster, ran.job) == [("n1", 1000, ""), ("n2", 1000, "")]
    job = report(cluster, ran.job)
    assert [gpu["requested_profiles"] for gpu in job["gpus"]] == [[], []]
    assert job["energy_j"] > 0
    assert "MAX_" not in cluster.run("gpupower", "job", str(ran.job)).stdout


def test_a_job_without_gpus_loads_no_nvml_and_makes_no_group(start_either):
    cluster = start_either()
    job = cluster.start_job("-N2")
    if cluster.setup.server:
        assert groups(cluster) == []
    assert (cluster.end_job(job), cluster.output(job)) == ("COMPLETED", "")
    ran = srun(cluster, "-N2", MAX_Q, "--gpu-power-strict")
    assert ran.status == 0
    assert ["no GPUs" in line for line in ran.told] == [True]
    assert cluster.gpus.loads() == []
    assert cluster.gpupower("jobs")["jobs"] == []
    assert cluster.run("gpupower", "job", str(job), check=False).returncode == 1

    neighbour = cluster.start_job("-w", "n1", "--gpus=1", MAX_Q)
    loads = cluster.gpus.loads()
    assert loads
    srun(cluster, "-w", "n1")
    assert cluster.gpus.loads() == loads
    assert cluster.end_job(neighbour) == "COMPLETED"


def test_every_spelling_of_a_value(start_cluster):
    cluster = start_cluster(nodes=uniform_nodes(1))
    for options, expected in {
        "--gpu-power-profile=MAX_Q": (850, "MAX_Q"),
        "--gpu-power-profile 1,Llm_Inference": (850, "MAX_Q,LLM_INFERENCE"),
        "--gpu-power-profile=0": (1000, "MAX_P"),
        "--gpu-power-profile=max-q-training": (850, "MAX_Q,LLM_TRAINING"),
        "--gpu-power-profile=max-p-inference": (1000, "MAX_P,LLM_INFERENCE"),
        "--gpu-power-profile=hpc --gpu-power-strict": (1000, "HPC"),
        "--gpu-power-cap=500": (500, ""),
        "--gpu-power-cap=80%": (800, ""),
        "--gpu-power=200W": (200, ""),
        f"--gpu-power-cap=900W {MAX_Q}": (900, "MAX_Q"),
    }.items():
        ran = srun(cluster, "--gpus=1", *options.split())
        assert (ran.status, ran.during, len(ran.told)) == (0, {("n1", 0): expected}, 1), options


def test_help_shows_every_option(cluster):
    for command in COMMANDS:
        shown = set(re.findall(r"--gpu-power[a-z-]*", cluster.run(command, "--help").stdout))
        assert shown >= {f"--gpu-power{end}" for end in ("", "-profile", "-cap", "-strict")}


def test_a_bad_value_is_refused_in_one_line_and_makes_no_job(cluster):
    for command in COMMANDS:
        refused = submit(cluster, command, "--gpu-power-profile=max-q,llm-trainig")
        (line,) = told(refused.stderr)
        assert refused.returncode != 0
        for part in (
            "'llm-trainig'",
            "nearest: llm-training",
            "max-q to save",
            "`gpupower profiles`",
        ):
            assert part in line
        for option in ("--gpu-power-cap", "--gpu-power"):
            refused = submit(cluster, command, f"{option}=lots")
            (line,) = told(refused.stderr)
            assert refused.returncode != 0
            assert "'lots'" in line
            assert "%" in line
    script = "#!/bin/sh\n#SBATCH --gpu-power-profile=maxq\n"
    refused = cluster.run("sbatch", stdin=script, user="alice", check=False)
    assert "'maxq' (nearest: max-q)" in refused.stderr
    assert cluster.run("squeue", "-h", "-t", "all").stdout == ""


def odd_values(marker):
    shell = [f"$(touch {marker})", f"`touch {marker}`", f"max-q;touch {marker}"]
    return [*shell, "%s%s%n", "max-q\nmax-p", "\x1b[2J", "\udcff", "mäx-q", "-1", "x" * 50_000]


def test_odd_values_are_refused_as_text(cluster):
    marker = cluster.work / "marker"
    profiles = ["", ",", "max-q,", "255", "4294967297", "1.0"]
    caps = ["", "0", "0%", "101%", "nan", "inf", "1e999", "500WW", "5 00", "9" * 30]
    for option, values in (("--gpu-power-profile", profiles), ("--gpu-power-cap", caps)):
        for value in values + odd_values(marker):
            refused = submit(cluster, "sbatch", f"{option}={value}")
            lines = told(refused.stderr)
            assert (refused.returncode, len(lines)) == (255, 1), (option, value[:40])
            assert lines[0].isprintable()
            assert len(lines[0]) < 1000
    assert not marker.exists()
    assert cluster.run("squeue", "-h", "-t", "all").stdout == ""


def test_the_hooks_check_again_what_the_plugin_would_refuse(start_either):
    cluster = start_either()
    marker = cluster.work / "marker"
    names = ["SPANK_GPUPOWER_PROFILE", "SPANK_GPUPOWER_CAP", "SLURM_JOB_NAME", "SLURM_JOB_ACCOUNT"]
    for job, value in enumerate(odd_values(marker), 1000):
        for hook in Hook:
            called = cluster.call_hook(hook, job, env=dict.fromkeys(names, value))
            assert (called.returncode, "panicked" in called.stderr) == (0, False), value[:40]
        assert sum("ignored" in notice for notice in report(cluster, job)["notices"]) == 2
    assert "\x1b" not in cluster.run("gpupower", "jobs").stdout
    assert (marker.exists(), cluster.gpus.writes()) == (False, [])


def test_a_users_environment_sets_no_option_and_no_config(cluster):
    names = ["SPANK_GPUPOWER_CAP", "SLURM_SPANK_GPUPOWER_CAP", "GPUPOWER_CAP"]
    ran = srun(cluster, "--gpus=1", env=dict.fromkeys(names, "300"))
    assert (ran.status, ran.during, ran.told) == (0, {}, [])
    lies = {"GPUPOWER_CONF": "/dev/null", "SLURM_JOB_GPUS": "3", "CUDA_VISIBLE_DEVICES": "3"}
    ran = srun(cluster, "--gpus=1", "-w", "n1", MAX_Q, env=lies)
    assert (ran.during, ran.told) == (
        {("n1", 0): (850, "MAX_Q")},
        ["n1: 1 GPU at 850 W with MAX_Q"],
    )


def test_sbatch_takes_directives_and_the_command_line_wins(cluster):
    script = f"#SBATCH --gpus=1 {MAX_Q}\n#SBATCH --gpu-power-cap=500\nsrun true; srun true"
    plain = cluster.sbatch(script=script)
    overridden = cluster.sbatch("--gpu-power-cap=600", script=script)
    bare = cluster.sbatch(
        "--export=NONE", script=script.replace("srun true", "/usr/bin/srun /bin/true")
    )
    cluster.wait_idle()
    assert limits(cluster, plain, overridden, bare) == [[500], [600], [500]]
    for job, limit in ((plain, 500), (overridden, 600), (bare, 500)):
        lines = [line.partition(": ")[2] for line in told(cluster.output(job))]
        assert lines == [f"1 GPU at {limit} W with MAX_Q"]


@pytest.mark.parametrize(
    ("directive", "typed"), [("--gpu-power", "--gpu-power-cap"), ("--gpu-power-cap", "--gpu-power")]
)
def test_the_command_line_wins_under_the_caps_other_name(cluster, directive, typed):
    script = f"#SBATCH {directive}=500\nsrun echo ran"
    job = cluster.sbatch(
        "-w", "n1", "--gpus=1", f"{typed}=600", "--gpu-power-strict", script=script
    )
    assert cluster.wait_job(job) == "COMPLETED", cluster.output(job)
    assert told(cluster.output(job)) == ["n1: 1 GPU at 600 W"]
    assert {it.new for it in cluster.gpus.writes() if it.what == "limit_w"} == {600, 1000}


def test_steps_inherit_sallocs_options_and_the_line_comes_once(cluster):
    steps = "echo $SLURM_JOB_ID; srun -N1 -n1 -w n2 true && srun -n4 true && srun true"
    options = ["-N2", "-n4", "--gres=gpu:1", MAX_Q, "--gpu-power-strict"]
    done = cluster.run("salloc", *options, "sh", "-c", steps, user="alice")
    job = int(done.stdout)
    cluster.wait_job(job)
    assert enforced(cluster, job) == [("n1", 850, "MAX_Q"), ("n2", 850, "MAX_Q")]
    assert len(cluster.gpus.writes()) == 2 * 2 * 3  # Three settings, there and back.
    lines = told(done.stderr)
    assert 1 <= len(lines) == len(set(lines))
    assert all(line.endswith("1 GPU at 850 W with MAX_Q") for line in lines)


def test_a_job_submitted_from_a_job_inherits_nothing(cluster):
    inner = "sbatch --parsable --gpus=1 --wrap='/usr/bin/srun /bin/true'"
    script = f"""
        {inner} > nested
        {inner} --export=NONE >> nested
        srun {inner} >> nested
        {inner} --gpu-power-cap=700 >> nested
    """
    options = ["--gpus=1", MAX_Q, "--gpu-power=500", "--gpu-power-strict"]
    assert cluster.wait_job(cluster.sbatch(*options, script=script)) == "COMPLETED"
    cluster.wait_idle()
    *plain, capped = map(int, (cluster.work / "nested").read_text().split())
    assert limits(cluster, *plain, capped) == [[1000], [1000], [1000], [700]]
    assert [cluster.output(job) for job in plain] == ["", "", ""]
    assert len(told(cluster.output(capped))) == 1
    for job in (*plain, capped):
        shown = report(cluster, job)
        assert (shown["requested_profiles"], shown["strict"]) == ([], False)


def test_each_array_task_has_its_own_report(start_either):
    cluster = start_either()
    array = cluster.sbatch("--array=0,4,5", "--gpus=1", MAX_Q, script="echo $SLURM_JOB_ID")
    cluster.wait_idle()
    for task in (0, 4, 5):
        line, job, _closing = (cluster.work / f"slurm-{array}_{task}.out").read_text().splitlines()
        assert "1 GPU at 850 W with MAX_Q" in line
        shown = report(cluster, f"{array}_{task}", user="alice")
        assert (shown["job_id"], shown["gpus"][0]["limit_w"]) == (int(job), 850)
    assert cluster.run("gpupower", "job", f"{array}_1", check=False).returncode == 1


def test_each_part_of_a_heterogeneous_batch_job_has_its_own_options(start_either):
    cluster = start_either()
    script = f"""#SBATCH -w n1 --gpus=1 {MAX_Q}
#SBATCH hetjob
#SBATCH -w n2 --gpus=2 --gpu-power-cap=400 --gpu-power-strict
srun --het-group=0 true && srun --het-group=1 true && srun --het-group=0,1 true"""
    job = cluster.sbatch(script=script)
    cluster.wait_idle()
    assert enforced(cluster, f"{job}+0") == [("n1", 850, "MAX_Q")]
    assert enforced(cluster, f"{job}+1") == [("n2", 400, "")] * 2
    assert told(cluster.output(job)) == ["n1: 1 GPU at 850 W with MAX_Q", "n2: 2 GPUs at 400 W"]
    assert cluster.job_state(job).split() == ["COMPLETED"] * 2
    written = {it.new for it in cluster.gpus.writes() if it.what == "limit_w"}
    assert written == {850, 400, 1000}


def test_each_part_of_a_heterogeneous_srun_has_its_own_options(cluster):
    first = ["-w", "n1", "--gpus=1", "--gpu-power-cap=500", "--gpu-power-strict"]
    ran = srun(cluster, *first, ":", "-w", "n2", "--gpus=1", "--gpu-power-cap=400")
    assert (ran.status, sorted(ran.told)) == (0, ["n1: 1 GPU at 500 W", "n2: 1 GPU at 400 W"])
    cluster.wait_idle()
    assert limits(cluster, f"{ran.job}+0", f"{ran.job}+1") == [[500], [400]]


def test_a_heterogeneous_part_without_options_gets_none(cluster):
    parts = ["-w", "n1", "--gpus=1", MAX_Q, ":", "-w", "n2", "--gpus=1"]
    job = cluster.sbatch(*parts, script="srun --het-group=0,1 true")
    cluster.wait_idle()
    assert told(cluster.output(job)) == ["n1: 1 GPU at 850 W with MAX_Q"]
    assert {event.node for event in cluster.gpus.writes()} == {"n1"}


def test_base_command_managers_comment_means_the_same_as_the_flag(start_either):
    cluster = start_either(nodes=uniform_nodes(1))
    for comment, flags, expected in [
        ('{"wpps":{"profiles":["max_q","llm_training"]}}', [], (850, "MAX_Q,LLM_TRAINING")),
        ('{"team": "a", "wpps": {"profiles": "max_p"}}', [], (1000, "MAX_P")),
        ('{"wpps":{"profiles":6}}', [], (1000, "LLM_INFERENCE")),
        ('{"wpps":{"profiles":["0", 7]}}', [], (1000, "MAX_P,LLM_TRAINING")),
        ('{"wpps":{"profiles":["hpc"]}}', [MAX_Q], (850, "MAX_Q")),
        ('{"wpps":{"profiles":["nonsense"]}}', [MAX_Q], (850, "MAX_Q")),
    ]:
        ran = srun(cluster, "--gpus=1", f"--comment={comment}", *flags)
        assert (ran.during, len(ran.told)) == ({("n1", 0): expected}, 1), comment


def test_a_comments_profiles_go_together_with_a_cap(cluster):
    comment = '--comment={"wpps":{"profiles":"max_q"}}'
    ran = srun(cluster, "-w", "n1", "--gpus=1", comment, "--gpu-power=500", "--gpu-power-strict")
    assert (ran.status, ran.told) == (0, ["n1: 1 GPU at 500 W with MAX_Q"])


def test_other_comments_are_left_alone_and_a_bad_one_is_named(cluster):
    for comment in ("max_q", '{"profiles":["max_q"]}', '{"wpps":', "[" * 900):
        ran = srun(cluster, "--gpus=1", f"--comment={comment}")
        assert (ran.status, ran.stderr) == (0, ""), comment
        assert f"Comment={comment}" in cluster.run("scontrol", "show", "job", str(ran.job)).stdout
    ran = srun(cluster, "--gpus=1", '--comment={"wpps":{"profiles":["max_q","max_x"]}}')
    assert ran.status == 0
    assert any("warning" in line and "'max_x'" in line for line in ran.told)
    assert cluster.gpus.writes() == []


def test_the_admin_comment_is_never_overwritten(cluster):
    job = cluster.sbatch("--hold", "--gpus=1", "--comment=mine", MAX_Q)
    cluster.run("scontrol", "update", f"JobId={job}", "AdminComment=billing-7")
    cluster.run("scontrol", "release", str(job))
    assert cluster.wait_job(job) == "COMPLETED"
    assert limits(cluster, job) == [[850]]
    shown = cluster.run("scontrol", "show", "job", str(job)).stdout.split()
    assert {"AdminComment=billing-7", "Comment=mine"} <= set(shown)

"""The manual's commands run, print what it shows, and name only what exists.

A page's `sh` blocks, and the `$` lines of its `console` blocks, run in order on one cluster.
Comments just above a block adjust that: `<!-- before: SHELL -->`, `<!-- exits 1 -->` and
`<!-- not run: WHY -->`.
"""

import re
import shlex
import shutil
import subprocess
import tomllib
from functools import cache

import pytest

from rig import EXAMPLES, uniform_nodes, wait_until
from rig.accounting import start_accounting
from rig.manual import PAGES, Step, blocks, unseen
from rig.paths import REPOSITORY, built

# These need whole machines. packaging/test_install.py and test_beside_slurm.py run them.
RUN_ELSEWHERE = {"install.md", "upgrading.md", "slurm.md"}
WRITTEN = [page for page in PAGES if page.name != "cli.md"]
FOR_DEVELOPERS = [REPOSITORY / name for name in ("tests/README.md", "crates/dps/README.md")]
# Whatever a page says, root must write only in the cluster's folder, which is $0.
READ_ONLY_HOST = """
mount --bind "$0" "$0"
mount -o remount,bind,ro /run/real-etc
if mountpoint -q /; then mount -o remount,bind,ro /; fi
cd "$0/work"
exec "$@"
"""


def by_name(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def runnable(page):
    """Blocks of make's targets are left out: one of them is this suite."""
    return [
        block
        for block in blocks(page)
        if block.steps() and block.note("not run") is None and not block.text.startswith("make ")
    ]


def busy_cluster(start_cluster):
    """What a page finds unless SCENES has another: a budget, and alice's job 1234 on n4."""
    cluster = start_cluster(
        nodes=uniform_nodes(4),
        agents=True,
        topology=EXAMPLES / "topology.toml",
        slurm_conf="FirstJobId=1234",
    )
    wait_until(lambda: len(cluster.gpupower("gpus")["gpus"]) == 16, "the agents to report")
    cluster.start_job("--nodelist=n4", "--gpus=4")
    return cluster


def unbudgeted_cluster(start_cluster):
    cluster = start_cluster(nodes=uniform_nodes(4), agents=True)
    wait_until(lambda: len(cluster.gpupower("gpus")["gpus"]) == 16, "the agents to report")
    return cluster


def misspelled_gres(start_cluster):
    cluster = start_cluster(nodes=uniform_nodes(1, gpus=1))
    for name, line in {
        "slurm.conf": "NodeName=dgx[03-10] CPUs=224 Gres=gpu:H100:8",
        "gres.conf": "NodeName=dgx[03-10] Name=gpu Type=h100 File=/dev/nvidia[0-7]",
    }.items():
        with (cluster.etc / "slurm" / name).open("a") as file:
            print(line, file=file)
    return cluster


def accounted_job(start_cluster):
    cluster = start_cluster(nodes=uniform_nodes(1))
    cluster.slurmctld.stop()
    with (cluster.etc / "slurm/slurm.conf").open("a") as file:
        print("AccountingStorageTRES=gres/gpu", file=file)
    start_accounting(cluster)
    cluster.run("srun", "--gpus=4", "sleep", "1")
    wait_until(lambda: "COMPLETED" in cluster.run("sacct", "-aX").stdout, "sacct to have the job")
    return cluster


SCENES = {
    "README.md": lambda start_cluster: start_cluster(agents=True),
    "budgets.md": unbudgeted_cluster,
    "first-node.md": lambda start_cluster: start_cluster(nodes=uniform_nodes(1), server=False),
    "gres.md": misspelled_gres,
    "simulate.md": accounted_job,
}


def start_scene(start_cluster, page):
    cluster = SCENES.get(page.name, busy_cluster)(start_cluster)
    for name in ("train", "prepare"):
        (cluster.work / name).symlink_to("/bin/true")
    shutil.copytree(EXAMPLES, cluster.work / EXAMPLES.name)
    # A page may rightly leave a standing setting behind.
    cluster.expect_clean = False
    return cluster


def run(cluster, step):
    """Each step has its own shell, which takes over the variables that earlier ones exported."""
    if step.code.startswith("#!") and "#SBATCH" in step.code:
        return cluster.run("sbatch", "--wait", stdin=step.code, user="alice", check=False)
    kept = f"{cluster.work}/.exported-{step.user}"
    # A debug build takes minutes to simulate days of a cluster of the manual's size.
    code = step.code.replace("--gpus 512", "--gpus 4 --saturate --window 1h")
    script = f"exec 2>&1; [ ! -e {kept} ] || . {kept}\ntrap 'export -p > {kept}' EXIT\n{code}"
    confine = ["unshare", "--mount", "--propagation=unchanged", "sh", "-ec", READ_ONLY_HOST]
    become = ["setpriv", f"--reuid={step.user}", f"--regid={step.user}", "--clear-groups"]
    argv = [*confine, cluster.folder, *become, "bash", "-eo", "pipefail", "-c", script]
    return cluster.run(*argv, env={"TMPDIR": str(cluster.work), "USER": step.user}, check=False)


@by_name([page for page in PAGES if page.name not in RUN_ELSEWHERE and runnable(page)])
def test_the_commands_run_and_print_what_is_shown(start_cluster, page):
    cluster = start_scene(start_cluster, page)
    for block in runnable(page):
        if before := block.note("before"):
            result = run(cluster, Step(before))
            assert result.returncode == 0, f"before {block.place}:\n{result.stdout}"
        statuses = []
        for step in block.steps():
            result = run(cluster, step)
            said = f"{block.place}: {step.code}\n{result.stdout}{result.stderr}"
            assert result.returncode in (0, int(block.note("exits") or 0)), said
            assert not unseen(step, result.stdout), said
            statuses.append(result.returncode)
            # srun returns before its job's epilogs are over.
            if step.code.startswith("srun "):
                wait_until(lambda: not cluster.run("squeue", "-ht", "CG").stdout, "the epilogs")
        assert max(statuses) == int(block.note("exits") or 0), block.place


def gpupower(*arguments):
    return subprocess.run([built("gpupower"), *arguments], capture_output=True, text=True)


@cache
def help_of(path):
    """A command's flags, and the names of its subcommands."""
    text = gpupower(*path, "--help").stdout
    listed = re.search(r"^Commands:\n((?:.+\n)+)", text, re.MULTILINE)
    names = re.findall(r"^  (\S+)|\[alias\w*: (\S+)\]", listed[1], re.MULTILINE) if listed else []
    flags = re.findall(r"^ +(?:(-\w), )?(--[\w-]+)", text, re.MULTILINE)
    return {it for pair in flags for it in pair}, {it for pair in names for it in pair}


def unknown_words(line):
    path, unknown = (), []
    for word in shlex.split(line.replace("\\|", "/"), comments=True):
        flags, subcommands = help_of(path)
        if word in ("|", ">", ">>", "&&", "||", ";", "&") or word.startswith("<<"):
            break
        if word in subcommands:
            path += (word,)
        elif re.match(r"--?[a-z]", word):
            unknown += [] if word.partition("=")[0] in flags else [word]
        elif subcommands and re.fullmatch(r"[a-z-]+", word):
            unknown.append(word)
    return unknown


def code_of(page):
    """Each span of code in the prose, and each line of a command."""
    prose = re.sub(r"(?ms)^ *```.*?^ *```$", "", page.read_text())
    spans = [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose)]
    steps = [step.code.replace("\\\n", " ") for block in blocks(page) for step in block.steps()]
    return spans + [line.strip() for code in steps for line in code.splitlines()]


@by_name([*WRITTEN, *FOR_DEVELOPERS])
def test_the_commands_flags_and_targets_that_are_named_exist(page):
    makefiles = (REPOSITORY / "Makefile").read_text()
    for included in " ".join(re.findall(r"(?m)^include (.*)", makefiles)).split():
        makefiles += (REPOSITORY / included).read_text()
    targets = " ".join(re.findall(r"(?m)^([a-z][\w -]*):(?!=)", makefiles)).split()
    for code in code_of(page):
        if code.startswith("gpupower "):
            assert not unknown_words(code.removeprefix("gpupower ")), code
        elif made := re.match(r"make ((?:[a-z][a-z-]*(?: |$))+)", code):
            assert set(made[1].split()) <= set(targets), code


def test_a_wrong_command_or_output_is_noticed():
    assert unknown_words("rg list --json") == []
    assert unknown_words("pool bindings drop lab --jsn") == ["drop", "lab", "--jsn"]
    step = Step("", shown=("n1: 4 GPUs at 850 W", "Job 1 ... ended", "LIMIT"))
    assert unseen(step, "n2:  8 GPUs at 59.5 W\nJob 7 of bob: ended\nLIMITS") == ["LIMIT"]


def test_the_toml_that_is_shown_is_accepted(start_cluster):
    # Only for its private network: a config may name any host.
    cluster = start_cluster(nodes=uniform_nodes(1), server=False)
    file = cluster.work / "shown.toml"

    def complaint(text):
        file.write_text(text)
        if {"domain", "nodes"} & set(tomllib.loads(text)):
            result = cluster.run("gpupower", "topology", "validate", file, check=False)
            return result.returncode and result.stdout + result.stderr
        result = cluster.run("gpupower", "profiles", "--config", file, check=False)
        return result.returncode == 2 and result.stderr

    assert "lissen" in complaint('[server]\nlissen = "ctl:1"')
    for block in (block for page in WRITTEN for block in blocks(page)):
        if block.kind == "toml" and block.note("not run") is None:
            assert not complaint(block.text), block.place


def test_the_architecture_names_only_files_and_types_that_exist():
    page = (REPOSITORY / "docs/architecture.md").read_text()
    files = re.findall(r"`([\w/-]+/[\w-]+\.rs)`", page)
    assert len(files) > 30
    assert [file for file in files if not (REPOSITORY / file).exists()] == []

    glossary = page.split("## Glossary")[1].split("\n## ")[0]
    types = {name for row in glossary.splitlines() for name in re.findall(r"`([A-Z]\w+)[`:]", row)}
    sources = [*REPOSITORY.glob("libpower/src/**/*.rs"), *REPOSITORY.glob("crates/*/src/**/*.rs")]
    defined = re.findall(r"pub struct (\w+)", "".join(file.read_text() for file in sources))
    assert types - set(defined) == {"MaxQ"}


@by_name([*PAGES, *FOR_DEVELOPERS, REPOSITORY / "CHANGELOG.md"])
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", it).replace(" ", "-") for it in headings]


def test_the_command_reference_is_current():
    page = (REPOSITORY / "docs/cli.md").read_text()
    assert gpupower("manual", "reference").stdout == page, "run `make reference`"

"""`gpupower gres check` beside real slurmctld and slurmd, whose GPUs are empty device files.

`make test` tries a sample. `make test-releases` sets GRES_SEEDS, and tries all on each release.
"""

import json
import os
import subprocess

import pytest

from rig.bare_slurm import MAIN_FILE, bare_slurm, node_names
from rig.gres_configs import generated, written
from rig.paths import built

SEEDS = os.environ.get("GRES_SEEDS")
CONFIGS = [*written()[:: 1 if SEEDS else 8], *map(generated, range(int(SEEDS or 10)))]
# One fix can uncover the next fault.
MOST_PATCHES = 3


@pytest.fixture(scope="module")
def slurm():
    with bare_slurm() as slurm:
        yield slurm


def check(slurm):
    options = [f"--slurm-conf={MAIN_FILE}", f"--slurm-version={slurm.version}", "--diff", "--json"]
    command = [built("gpupower"), "gres", "check", *options]
    answer = json.loads(subprocess.run(command, cwd=slurm.conf_folder, stdout=-1).stdout)
    return [it for it in answer["findings"] if it["severity"] == "error"], answer["patch"]


def failure(slurm, node):
    # In the cases, nodes without GPUs have names that start with c.
    return slurm.failure(node, has_gpus=not node.startswith("c"))


@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: config.title)
def test_an_error_means_that_slurm_fails_and_its_patch_that_it_works(slurm, config):
    slurm.write(config.files)
    errors, patch = check(slurm)
    heading = f"NodeName={errors[0]['nodes']}" if errors else ""
    node = node_names("\n".join([heading, *config.files.values(), "NodeName=g1"]))[0]
    found = failure(slurm, node)
    said = [it["message"] for it in errors]
    assert bool(errors) == bool(found), f"{config.files} {said} {found!r}"

    for _ in range(MOST_PATCHES):
        if not errors or "\n+++ " not in patch:
            break
        subprocess.run(
            ["patch", "-sp1", "--binary"], cwd=slurm.conf_folder, input=patch.encode(), check=True
        )
        before, (errors, patch) = said, check(slurm)
        said = [it["message"] for it in errors]
        assert said != before or "\n+++ " not in patch, f"{config.files} {said}"
        if not errors:
            found = failure(slurm, node)
            assert not found, f"after its patch, {config.files} {before} {found!r}"
    else:
        pytest.fail(f"the patches do not come to an end: {config.files}")

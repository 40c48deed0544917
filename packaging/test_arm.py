"""`make test-arm`: the aarch64 build, run under qemu-user and packaged.

Slurm and the plugin that it loads are this machine's. The hook, the agent, the server, the command
and the NVML and MUNGE libraries that they load are aarch64.
"""

import json
import os
import platform
import re
import shutil
from functools import partial
from pathlib import Path

import pytest

from rig import uniform_nodes, wait_until
from rig.jobs import enforced, report, srun, wait_released
from rig.paths import BINARIES
from test_packages import OLDEST_GLIBC, files, make, run

pytest_plugins = ["conftest"]

ARM = Path(os.environ["ARM_BINARIES"]).resolve()
MUNGE = Path(os.environ["ARM_MUNGE"]).resolve()
QEMU = ("/usr/bin/qemu-aarch64", "-L", "/usr/aarch64-linux-gnu")
PROGRAMS = ("gpupower", "gpupower-hook", "gpupowerd")
PLUGIN = "libspank_gpupower.so"

LOADER = r"""
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

long slurm_api_version(void) { return atol(getenv("API")) << 16; }

int main(int count, char **words) {
    void *plugin = dlopen(words[1], RTLD_NOW);
    if (!plugin) return puts(dlerror());
    unsigned version = *(unsigned *) dlsym(plugin, "plugin_version");
    printf("%s/%s %u.%02u", (char *) dlsym(plugin, "plugin_type"),
           (char *) dlsym(plugin, "plugin_name"), version >> 16, version >> 8 & 255);
}
"""


def replace(path, content):
    """By renaming, since the old file may be running, or be a hard link into the build."""
    draft = path.with_name("draft")
    draft.write_bytes(content)
    draft.chmod(0o755)
    draft.replace(path)


@pytest.fixture
def start_arm(start_cluster):
    def start(*, server, agents=False):
        cluster = start_cluster(nodes=uniform_nodes(1, gpus=2), server=server, agents=False)
        # The cluster's users may have no way into the checkout.
        copies = cluster.folder / "arm"
        copies.mkdir()
        shutil.copy(next(MUNGE.rglob("libmunge.so.2")), copies)
        for name in PROGRAMS:
            replace(copies / name, (ARM / name).read_bytes())
            command = f"{' '.join(QEMU)} -E LD_LIBRARY_PATH={copies} {copies / name}"
            replace(cluster.folder / "bin" / name, f'#!/bin/sh\nexec {command} "$@"\n'.encode())
        # From here on, only an aarch64 program can reach the GPUs.
        replace(cluster.gpus.library, (ARM / "libnvml_sim.so").read_bytes())
        cluster.hooks.capture(cluster.folder / "log/hooks.log")
        if server:
            cluster.server.restart()
        if agents:
            cluster.agents["n1"].start()
            listed = partial(cluster.run, "gpupower", "gpus", check=False)
            wait_until(lambda: "B200" in listed().stdout, "the agent's first report")
        return cluster

    return start


def test_probe_reads_what_the_gpus_hold(start_arm):
    cluster = start_arm(server=False)
    cluster.gpus.set("n1", 0, persistence=True, limit_w=640, profiles=["MAX_Q", "HPC"])
    cluster.gpus.remember("n1")
    probe = cluster.run("gpupower-hook", "probe", "--json", env={"SLURMD_NODENAME": "n1"})
    keys = ("index", "uuid", "minor", "min_w", "max_w", "limit_w", "persistence")
    keys += ("requested_profiles", "enforced_profiles")
    for shown, gpu in zip(json.loads(probe.stdout)["gpus"], cluster.gpus.on("n1"), strict=True):
        assert [shown[key] for key in keys] == [getattr(gpu, key) for key in keys]
    assert cluster.gpus.writes() == []


@pytest.mark.parametrize(
    ("server", "agents"),
    [(False, False), (True, False), (True, True)],
    ids=["alone", "server", "agent"],
)
def test_a_job_is_capped_restored_and_reported(start_arm, server, agents):
    cluster = start_arm(server=server, agents=agents)
    ran = srun(cluster, "--gpus=1", "--gpu-power-cap=500", "--gpu-power-profile=llm-training")
    assert (ran.status, ran.during) == (0, {("n1", 0): (500, "LLM_TRAINING")})
    assert "500 W" in ran.told[0]
    wait_released(cluster)
    assert enforced(cluster, ran.job) == [("n1", 500, "LLM_TRAINING")]
    assert report(cluster, ran.job)["gpus"][0]["energy_j"] > 0
    assert "500 W" in cluster.run("gpupower", "job", str(ran.job), user="alice").stdout


def test_the_agent_repairs_a_raise_by_hand(start_arm):
    cluster = start_arm(server=True, agents=True)
    cluster.start_job("--gpus=1", "--gpu-power-cap=500")
    cluster.gpus.set("n1", cluster.gpus.by_minor("n1", 0).index, limit_w=900)
    wait_until(lambda: cluster.gpus.altered() == {("n1", 0): (500, "")}, "the repair")


def test_the_plugin_loads_and_names_the_running_release(tmp_path):
    needed = run("aarch64-linux-gnu-nm", "-D", "--undefined-only", ARM / PLUGIN).stdout
    names = set(re.findall(r" ((?:slurm|spank)\w+)", needed)) - {"slurm_api_version"}
    code = LOADER + "".join(f"void {name}(void) {{}}\n" for name in names)
    run("aarch64-linux-gnu-gcc", "-rdynamic", "-xc", "-", "-o", tmp_path / "load", input=code)
    for api, release in {"38": "22.05", "42": "24.11", "45": "26.05"}.items():
        loaded = run(*QEMU, tmp_path / "load", ARM / PLUGIN, env={"API": api})
        assert loaded.stdout == f"spank/gpupower {release}"


@pytest.mark.parametrize("name", [*PROGRAMS, PLUGIN])
def test_a_binary_can_be_mapped_in_the_64_kib_pages_of_graces_kernels(name):
    headers = run("readelf", "--wide", "--segments", ARM / name).stdout
    assert set(re.findall(r"(?m)^ +LOAD .* (\w+)$", headers)) == {"0x10000"}


def test_the_packages_are_for_arm_and_otherwise_like_this_machines(tmp_path):
    for kind, binaries in {"arm": ARM, "native": BINARIES}.items():
        folder = tmp_path / kind
        make(
            "package", f"BINARIES={binaries}", f"PACKAGES={folder}", f"OLDEST_GLIBC={OLDEST_GLIBC}"
        )
        for deb in folder.glob("*.deb"):
            run("dpkg-deb", "--extract", deb, folder / "root")

    query = ("rpm", f"--dbpath={tmp_path}/db", "-qp")
    for name in ("gpupower", "gpupower-server"):
        [deb] = tmp_path.glob(f"arm/{name}_*_arm64.deb")
        [rpm] = tmp_path.glob(f"arm/{name}-[0-9]*.aarch64.rpm")
        [native_rpm] = tmp_path.glob(f"native/{name}-[0-9]*.{platform.machine()}.rpm")
        assert run("dpkg-deb", "--field", deb, "Architecture").stdout == "arm64\n"
        assert run(*query, rpm, "--queryformat=%{ARCH} %{OS}").stdout == "aarch64 linux"
        assert run(*query, rpm, "--list").stdout == run(*query, native_rpm, "--list").stdout
        assert "ARM aarch64" in run(*query, rpm, "--fileclass").stdout
        assert not re.search("x86[-_]64", run(*query, rpm, "--requires", "--provides").stdout)

    arm, native = tmp_path / "arm/root", tmp_path / "native/root"
    assert files(arm) == files(native)
    for path in (Path(name[1:]) for name in files(arm)):
        is_binary = path.name in (*PROGRAMS, PLUGIN) and "share" not in path.parts
        # So the man pages and the completions are whole, though an emulated command wrote them.
        original = ARM / path.name if is_binary else native / path
        assert (arm / path).read_bytes() == original.read_bytes(), path


def test_binaries_of_two_architectures_are_not_packaged(tmp_path):
    for name in PROGRAMS:
        (tmp_path / name).symlink_to(BINARIES / name)
    (tmp_path / PLUGIN).symlink_to(ARM / PLUGIN)
    settings = (f"BINARIES={tmp_path}", f"PACKAGES={tmp_path}/out", f"OLDEST_GLIBC={OLDEST_GLIBC}")
    result = make("package", *settings, check=False)
    assert (result.returncode, f"{PLUGIN} is for aarch64" in result.stderr) == (2, True)
    assert list(tmp_path.glob("out/*.*")) == []

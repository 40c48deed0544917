"""One plugin binary names the Slurm release that loads it, and loads whatever that lacks."""

import json
import os
import subprocess
import sys

import pytest

from rig import uniform_nodes
from rig.jobs import srun, told
from rig.paths import REPOSITORY, built

# By the API version that each release's libslurm reports.
RELEASES = {38: "22.05", 39: "23.02", 40: "23.11", 41: "24.05"}
RELEASES |= {42: "24.11", 43: "25.05", 44: "25.11", 45: "26.05"}
RELEASES |= {46: "26.11", 47: "27.05", 48: "27.11", 61: "34.05"}
TOO_OLD = (0, 37)
FUNCTIONS = ["slurm_error", "slurm_spank_log", "spank_context", "spank_get_item", "spank_getenv"]
FUNCTIONS += ["spank_job_control_setenv", "spank_job_control_unsetenv"]

LOAD = """
import ctypes, sys
ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
version = ctypes.c_uint32.in_dll(ctypes.CDLL(sys.argv[2]), "plugin_version").value
print(f"{version >> 16}.{version >> 8 & 255:02}" if version else "refused")
"""
# The plugin's version.rs, with the few names that it takes from the libc crate.
ALONE = """
extern crate self as libc;
pub use std::ffi::c_void;
pub const RTLD_DEFAULT: *mut c_void = std::ptr::null_mut();
unsafe extern "C" {{ pub fn dlsym(_: *mut c_void, _: *const std::ffi::c_char) -> *mut c_void; }}
#[path = "{path}"]
mod version;
"""


def output(*argv, **options):
    return subprocess.run(argv, check=True, text=True, stdout=subprocess.PIPE, **options).stdout


def symbols(which):
    listed = output("nm", "--dynamic", which, "--just-symbols", built("libspank_gpupower.so"))
    return listed.split()


def stub(folder, api):
    """A library that reports this API version, and has no other function."""
    code = f"long slurm_api_version(void) {{ return {api} << 16; }}\n"
    library = folder / f"libapi{api}.so"
    output("gcc", "-shared", "-fPIC", "-xc", "-", "-o", library, input=code)
    return library


def release_of(plugin, slurm):
    return output(sys.executable, "-IS", "-c", LOAD, slurm, plugin).strip()


def test_the_plugin_adopts_each_release_from_22_05_on(tmp_path):
    for api in (*RELEASES, *TOO_OLD):
        release = release_of(built("libspank_gpupower.so"), stub(tmp_path, api))
        assert release == RELEASES.get(api, "refused")


def test_the_plugin_exports_only_what_slurm_looks_for():
    exported = symbols("--defined-only")
    assert "slurm_spank_init" in exported
    assert [name for name in exported if not name.startswith(("plugin_", "slurm_spank_"))] == []


def plugin_check(cluster):
    """doctor's verdict on the plugin, and the messages of its findings."""
    answer = json.loads(cluster.run("gpupower", "doctor", "--json", check=False).stdout)
    (status,) = [check["status"] for check in answer["checks"] if check["name"] == "plugin"]
    return status, " ".join(finding["message"] for finding in answer["findings"])


def without_function(cluster, name):
    """Installs a plugin that asks for this function by a name that Slurm does not have."""
    plugin = cluster.folder / "bin/libspank_gpupower.so"
    code = built(plugin.name).read_bytes()
    assert f"{name}\0".encode() in code
    plugin.unlink()
    plugin.write_bytes(code.replace(f"{name}\0".encode(), f"{name[:-1]}X\0".encode()))


def assert_harmless(cluster, why):
    ran = srun(cluster, "--gpus=1", "--gpu-power-cap=400", "--gpu-power-strict")
    assert (ran.status, ran.during) == (0, {})
    (warning,) = ran.told
    assert "have no effect" in warning
    assert why in warning


def test_a_missing_function_disables_the_plugin_and_stops_no_job(start_cluster):
    cluster = start_cluster(nodes=uniform_nodes(1))
    for name in FUNCTIONS:
        without_function(cluster, name)
        assert_harmless(cluster, f"lacks {name[:-1]}")
    status, messages = plugin_check(cluster)
    assert (status, "lacks a function" in messages) == ("error", True)
    advised = cluster.run("srun", "--test-only", "--gpu-power-strict", "true")
    assert "lacks spank_" in advised.stderr

    without_function(cluster, "spank_option_register")
    cluster.slurmd["n1"].restart()
    assert cluster.wait_job(cluster.sbatch("--gpus=1")) == "COMPLETED"
    assert plugin_check(cluster)[0] == "error"


def test_an_admin_can_disable_the_plugin(start_cluster):
    cluster = start_cluster(nodes=uniform_nodes(1))
    plugstack = cluster.etc / "slurm/plugstack.conf"
    plugstack.write_text(plugstack.read_text().rstrip() + " disabled\n")
    cluster.slurmd["n1"].restart()
    assert_harmless(cluster, "plugstack.conf")
    script = "srun true; srun --gpu-power-cap=300 true"
    job = cluster.sbatch("--gpus=1", "--gpu-power-profile=no-such", script=script)
    assert cluster.wait_job(job) == "COMPLETED"
    assert len(told(cluster.output(job))) == 1
    assert cluster.gpus.writes() == []
    status, messages = plugin_check(cluster)
    assert (status, "is disabled" in messages) == ("warning", True)


@pytest.mark.parametrize(("command", "named"), [("sbatch", "sbatch"), ("scontrol", "slurmctld")])
def test_doctor_warns_of_a_release_that_it_does_not_know(start_cluster, command, named):
    cluster = start_cluster(nodes=uniform_nodes(1))
    config = cluster.etc / "gpupower/gpupower.toml"
    config.write_text(config.read_text().replace('"/usr/bin"', f'"{cluster.work}"'))
    for other in {"sbatch", "scontrol"} - {command}:
        (cluster.work / other).symlink_to(f"/usr/bin/{other}")
    wrapper = cluster.work / command
    for release, expected in (("26.11.9", "ok"), ("27.05.0", "warning")):
        renumber = f"sed 's/{cluster.slurm_version}/{release}/'"
        wrapper.write_text(f'#!/bin/sh\n/usr/bin/{command} "$@" | {renumber}\n')
        wrapper.chmod(0o755)
        status, messages = plugin_check(cluster)
        assert status == expected
    assert f"{named} is from Slurm 27.05.0" in messages


def test_a_build_can_pin_one_release(tmp_path):
    def build(release):
        rustc = [os.environ.get("RUSTC", "rustc"), "--edition=2024", "--crate-type=cdylib"]
        return subprocess.run(
            [*rustc, "-", "-o", tmp_path / "libpinned.so"],
            input=ALONE.format(path=REPOSITORY / "spank-plugin/src/version.rs"),
            env={**os.environ, "GPUPOWER_SLURM_RELEASE": release},
            capture_output=True,
            text=True,
        )

    assert "such as 24.11" in build("24.11.5").stderr
    build("24.11").check_returncode()
    for api in (38, 42, 46):
        assert release_of(tmp_path / "libpinned.so", stub(tmp_path, api)) == "24.11"

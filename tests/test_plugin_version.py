"""One plugin binary names the Slurm release that loads it, if it knows that release."""

import os
import subprocess
import sys

from rig.paths import REPOSITORY, built

# By the API version that each release's libslurm reports.
RELEASES = {38: "22.05", 39: "23.02", 40: "23.11", 41: "24.05"}
RELEASES |= {42: "24.11", 43: "25.05", 44: "25.11", 45: "26.05"}
UNKNOWN = (0, 37, 46, 255)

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


def stub(folder, api, others=()):
    """A library that reports this API version, and has empty functions of the other names."""
    code = f"long slurm_api_version(void) {{ return {api} << 16; }}\n"
    code += "".join(f"void {name}(void) {{}}\n" for name in others)
    library = folder / f"libapi{api}.so"
    output("gcc", "-shared", "-fPIC", "-xc", "-", "-o", library, input=code)
    return library


def release_of(plugin, slurm):
    return output(sys.executable, "-IS", "-c", LOAD, slurm, plugin).strip()


def test_the_plugin_adopts_each_known_release_and_no_other(tmp_path):
    needed = [name for name in symbols("--undefined-only") if name.startswith(("slurm", "spank"))]
    for api in (*RELEASES, *UNKNOWN):
        release = release_of(built("libspank_gpupower.so"), stub(tmp_path, api, needed))
        assert release == RELEASES.get(api, "refused")


def test_the_plugin_exports_only_what_slurm_looks_for():
    exported = symbols("--defined-only")
    assert "slurm_spank_init" in exported
    assert [name for name in exported if not name.startswith(("plugin_", "slurm_spank_"))] == []


def test_slurm_refuses_the_plugin_on_an_unknown_release(cluster):
    unknown = {"LD_PRELOAD": str(stub(cluster.work, 46))}
    refused = cluster.run("sbatch", "--wrap=true", env=unknown, check=False)
    assert (refused.returncode, "libspank_gpupower.so" in refused.stderr) == (1, True)
    assert cluster.run("squeue", "-h", "-t", "all").stdout == ""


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

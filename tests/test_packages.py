"""What `make install` and `make package` lay out. packaging/test_install.py installs it."""

import os
import platform
import re
import subprocess
from pathlib import Path

import pytest

from rig.paths import BINARIES, REPOSITORY, built

UNITS = ("gpupowerd.service", "gpupower-agent.service")
# Up to Debian 12's glibc, a build needs no more than RHEL 9's. On a newer one it may.
BUILT_ON = platform.libc_ver()[1]
OLDEST_GLIBC = "2.34" if BUILT_ON <= "2.36" else BUILT_ON


def run(*argv, check=True, **options):
    result = subprocess.run(argv, capture_output=True, text=True, **options)
    assert not (check and result.returncode), result.stdout + result.stderr
    return result


def make(*arguments, check=True):
    # Not the settings of the make that runs this suite.
    options = {"env": {"PATH": os.environ["PATH"]}, "cwd": REPOSITORY, "umask": 0o077}
    return run("make", f"BINARIES={BINARIES}", *arguments, check=check, **options)


def files(folder):
    return {f"/{path.relative_to(folder)}" for path in folder.rglob("*") if not path.is_dir()}


def test_install_honours_prefix_and_destdir_and_uninstall_undoes_it(tmp_path):
    root = tmp_path / "a root"
    place = (f"DESTDIR={root}", "PREFIX=/opt/power")
    make("install", *place)
    prefix = root / "opt/power"
    assert all(path.startswith("/opt/power/") for path in files(root))
    assert all(path.stat().st_mode & 0o066 == 0o044 for path in root.rglob("*"))
    configs = [*(prefix / "share/gpupower").glob("*.conf"), *prefix.rglob("*.service")]
    named = {
        it for path in configs for it in re.findall(r"/\S*s?(?:bin|lib)/\S+", path.read_text())
    }
    named.remove("/bin/sh")
    programs = {"sbin/gpupowerd", "sbin/gpupower-hook", "lib/slurm/libspank_gpupower.so"}
    assert named == {f"/opt/power/{program}" for program in programs}
    assert named <= files(root)

    complete = "COMP_WORDS=(gpupower pool bi); COMP_CWORD=2; _gpupower gpupower bi pool"
    script = f'. "$0"; {complete}; echo $COMPREPLY'
    completions = prefix / "share/bash-completion/completions/gpupower"
    assert run("bash", "-c", script, completions).stdout == "bindings\n"
    assert "--dry-run" in run("man", "-l", prefix / "share/man/man1/gpupower-domain-set.1").stdout

    (prefix / "bin/other").touch()
    make("uninstall", *place)
    assert files(root) == {"/opt/power/bin/other"}


def test_both_kinds_of_package_hold_the_same_files_and_enable_nothing(tmp_path):
    make("package", f"PACKAGES={tmp_path}", f"OLDEST_GLIBC={OLDEST_GLIBC}")
    root = tmp_path / "root"
    for name in ("gpupower", "gpupower-server"):
        [deb], [rpm] = tmp_path.glob(f"{name}_*.deb"), tmp_path.glob(f"{name}-[0-9]*.rpm")
        before = files(root)
        run("dpkg-deb", "--extract", deb, root)
        query = ("rpm", f"--dbpath={tmp_path}/db", "-qp", rpm, "--queryformat")
        listed = run(*query, r"[%{FILEMODES:perms} %{FILEUSERNAME} %{FILENAMES}\n]").stdout
        assert set(re.findall(r"(?m)^\S+ \S+", listed)) <= {
            f"{mode} root" for mode in ("-rw-r--r--", "-rwxr-xr-x", "drwxr-xr-x")
        }
        in_rpm = re.findall(
            r"(?m)^-.* (\S+)$", listed.replace("site-functions", "vendor-completions")
        )
        assert files(root) - before == {*in_rpm, f"/usr/share/doc/{name}/copyright"}
        assert run(*query, "%{ARCH}").stdout == platform.machine()
        native = run("dpkg", "--print-architecture").stdout
        assert run("dpkg-deb", "--field", deb, "Architecture").stdout == native
        assert ("/usr/sbin/gpupowerd" in in_rpm) == (name == "gpupower-server")
    assert all(path.startswith("/usr/") and ".wants/" not in path for path in files(root))
    assert "serde-" in (root / "usr/share/doc/gpupower/third-party-licences.txt").read_text()

    (root / "bin").mkdir()
    (root / "bin/sh").touch(0o755)
    for unit in UNITS:
        # The machine's own targets and shell are not in this root.
        analyze = ("systemd-analyze", f"--root={root}", "--man=no")
        (root / "usr/lib/systemd/system/sysinit.target").write_text("[Unit]\n")
        assert run(*analyze, "verify", unit).stderr == ""
        # Exposure runs from 0 to 100, and a service of root without a sandbox has 96.
        run(*analyze, "security", "--offline=yes", "--threshold=35", unit)


@pytest.mark.parametrize("name", ["gpupower", "gpupowerd", "gpupower-hook", "libspank_gpupower.so"])
def test_a_binary_needs_only_the_c_runtime_and_replaces_no_part_of_it(name):
    dynamic = run("readelf", "--wide", "--dynamic", "--dyn-syms", built(name)).stdout
    needed = set(re.findall(r"NEEDED.*\[(\w+)", dynamic))
    assert {"libc"} <= needed <= {"libc", "libm", "libgcc_s", "ld"}
    assert "_dl_find_object" not in dynamic


def test_a_binary_that_needs_a_newer_glibc_is_not_packaged(tmp_path):
    result = make("package", f"PACKAGES={tmp_path}", "OLDEST_GLIBC=2.9", check=False)
    assert re.search(r"needs glibc 2\.\d\d, and the packages are to run on 2\.9", result.stderr)
    assert (result.returncode, files(tmp_path)) == (2, set())


@pytest.mark.parametrize("program", ["gpupowerd", "gpupower-hook"])
def test_a_written_man_page_has_every_option_and_command(program):
    usage = run(built(program), "--help").stdout
    assert_describes(program, re.findall(r"--[a-z-]+|(?m:(?<=^  )[a-z]+)", usage))


def test_the_plugins_man_page_has_every_option(cluster):
    usage = cluster.run("srun", "--help").stdout
    assert_describes("spank_gpupower", re.findall(r"--gpu-power[a-z-]*", usage))


def assert_describes(name, words):
    page = run("man", "--warnings", "-l", Path(REPOSITORY, f"packaging/man/{name}.8"))
    assert (page.stderr, bool(words)) == ("", True)
    assert [word for word in words if word not in page.stdout] == []

"""`make test-install`: the manual's own commands, from the clone to the uninstall.

They run on two clean Debian systems, a controller and a GPU node. Only the GPUs are simulated.
With BINARIES in the environment, the clone packs those and builds nothing.
"""

import json
import os
import re
import shutil
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from rig import EXAMPLES, Gpus, Library, uniform_nodes, wait_until
from rig.budget import one_rack
from rig.cluster import PRODUCT
from rig.machine import boot, private_network
from rig.manual import section, unseen
from rig.paths import REPOSITORY
from rig.replay import overloads
from rig.stored import narrowed

ROOT = Path(os.environ["SLURM_ROOTS"], "bookworm").resolve()
FIRST_PACKAGES = REPOSITORY / "target/0.1.0/target/package"
WAYS = {"deb": "Debian and Ubuntu", "rpm": "RHEL", "source": "Without packages"}
# The manual gives these in prose, beside the commands for Debian.
# Debian's rpm does not know that glibc is installed.
INSTEAD = {
    "deb": {},
    "rpm": {
        r"rpm -U": "rpm -U --nodeps",
        r"apt-get install .*server.*": "rpm -U --nodeps gpupower-*.rpm",
        r"apt-get install .*": "rpm -U --nodeps --replacepkgs gpupower-[0-9]*.rpm",
        r"apt-get purge .*": "rpm -e $(rpm -qa 'gpupower*')",
    },
    "source": {
        r"/usr/": "/usr/local/",
        r"apt-get install .*": "make install",
        r"apt-get purge .*": "make uninstall",
    },
}
# Where the comment that opens a block says to run it.
PLACES = {
    "On every machine": ("ctl", "n1"),
    "On every machine that has its own /etc/slurm": ("ctl", "n1"),
    "On the controller": ("ctl",),
    "On each GPU node": ("n1",),
    "On the controller and a GPU node": ("ctl", "n1"),
    "As a user on any machine": ("ctl",),
}

# A cluster that has never heard of gpupower.
SITE = """
printf '127.0.0.1 localhost ctl\\n127.0.0.3 n1\\n' > /etc/hosts
useradd --uid 2001 alice
cp {shared}/*.conf /etc/slurm
printf '#!/bin/sh\\necho $SLURM_JOB_ID >> {shared}/own-prolog.log\\n' > /etc/slurm/own-prolog
chmod 755 /etc/slurm/own-prolog
for minor in 0 1 2 3; do ln -s null /dev/nvidia$minor; done
systemctl start munge {daemon}
"""
# The simulated library finds its node by this variable, and keeps its state beside itself.
SIMULATED_DRIVER = """
echo {nvml} > /etc/ld.so.conf.d/nvml.conf
ldconfig
mkdir /etc/systemd/system/gpupower-agent.service.d
cat > /etc/systemd/system/gpupower-agent.service.d/simulated.conf <<EOF
[Service]
Environment=SLURMD_NODENAME=n1
ReadWritePaths={nvml}
EOF
"""


def as_builder(script, folder):
    user = int(os.environ.get("SUDO_UID", 0))
    home = Path(f"~{os.environ.get('SUDO_USER', 'root')}").expanduser()
    env = {**os.environ, "HOME": str(home), "PATH": os.environ["BUILDER_PATH"], "MAKEFLAGS": ""}
    os.chown(folder, user, -1)
    subprocess.run(["bash", "-ec", script], cwd=folder, env=env, user=user, check=True)


@pytest.fixture(scope="module")
def clone():
    """A clone with packages in target/package, and their next revision in target/next."""
    with tempfile.TemporaryDirectory(prefix="gpupower-", dir="/var/tmp") as folder:
        Path(folder).chmod(0o755)
        [build] = section("install.md", "1. Build")
        as_builder(build.text.replace("URL", REPOSITORY.as_uri()), folder)
        clone = Path(folder, "gpupower")
        as_builder("make package REVISION=2 PACKAGES=target/next", clone)
        if not (clone / "target/release").exists():
            built = os.environ.get("BINARIES") or f"{os.environ['CARGO_TARGET_DIR']}/release"
            shutil.copytree(built, clone / "target/release", ignore=only_files)
        yield clone


def test_the_binaries_are_stripped(clone):
    for name in PRODUCT:
        sections = subprocess.check_output(["readelf", "-SW", clone / "target/release" / name])
        assert (b".text" in sections, b".symtab" in sections) == (True, False), name


def only_files(folder, names):
    return [name for name in names if Path(folder, name).is_dir()]


class Site:
    def __init__(self, way, clone, shared, running):
        self.way, self.clone, self.shared = way, clone, shared
        self.gpus = Gpus(shared / "nvml", uniform_nodes(1), Library.CURRENT)
        self.folder = clone if way == "source" else clone / "target/package"
        example = (EXAMPLES / "slurm.conf").read_text()
        conf = example[example.index("ClusterName") :].replace("n[1-2]", "n1")
        conf = conf.replace("proctrack/cgroup", "proctrack/linuxproc")
        conf += "SlurmdParameters=config_overrides\nSchedulerParameters=batch_sched_delay=0\n"
        (shared / "slurm.conf").write_text(conf + "Prolog=/etc/slurm/own-prolog\n")
        (shared / "gres.conf").write_text(
            (EXAMPLES / "gres.conf").read_text().replace("[1-2]", "1")
        )
        (shared / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")

        network = running.enter_context(private_network())
        options = [f"--bind={shared}", f"--bind-ro={clone}", f"--bind-ro={FIRST_PACKAGES}:/first"]
        self.machines = {}
        for name, daemon in (("ctl", "slurmctld"), ("n1", "slurmd")):
            machine = running.enter_context(boot(name, ROOT, network, options))
            machine.run(SITE.format(shared=shared, daemon=daemon))
            self.machines[name] = machine
        self.ctl, self.n1 = self.machines.values()
        self.n1.run(SIMULATED_DRIVER.format(nvml=shared / "nvml"))
        wait_until(lambda: self.ask("sinfo -ho %T") == "idle", "n1 to register")

    def ask(self, script, user="root"):
        return self.ctl.run(script, user, self.shared).stdout.strip()

    def follow(self, blocks, check=True):
        """Runs each block where it says, and returns the last result."""
        for block in blocks:
            place = block.text.splitlines()[0].removeprefix("# ")
            user = "alice" if place.startswith("As a user") else "root"
            for name, step in ((name, it) for name in PLACES[place] for it in block.steps()):
                code = step.code
                for said, meant in INSTEAD[self.way].items():
                    code = re.sub(said, meant, code)
                script = f"export SLURMD_NODENAME=n1\n{code}" if name == "n1" else code
                folder = self.folder if re.search(r"\.deb|\.rpm|make ", code) else self.shared
                result = self.machines[name].run(script, user, folder, check)
                assert not unseen(step, result.stdout), f"{block.place}:\n{result.stdout}"
        return result

    def start_job(self, options):
        wait = ": > started-$SLURM_JOB_ID; until [ -e end-$SLURM_JOB_ID ]; do sleep 0.1; done"
        job = self.ask(f"sbatch --parsable {options} --wrap='{wait}'", "alice")
        wait_until((self.shared / f"started-{job}").exists, f"job {job} to start")
        return job

    def end_job(self, job):
        (self.shared / f"end-{job}").touch()
        state = f"squeue -h -t all -j {job} -o %T"
        wait_until(lambda: self.ask(state) == "COMPLETED", f"job {job} to complete")

    def limits(self):
        return sorted(gpu.limit_w for gpu in self.gpus.on("n1"))

    def on_both(self, script):
        return [machine.run(script, check=False).stdout for machine in self.machines.values()]


@pytest.fixture(params=WAYS)
def site(request, clone):
    with ExitStack() as running:
        shared = Path(running.enter_context(tempfile.TemporaryDirectory(dir="/srv")))
        shared.chmod(0o777)
        site = Site(request.param, clone, shared, running)
        yield site
        print(*site.on_both("journalctl -u 'gpupower*'; journalctl -t gpupower-hook"))


def test_the_manual_from_installing_to_uninstalling(site):
    slurm = "cat /etc/slurm/*"
    services = "systemctl show -P MainPID -P UnitFileState gpupowerd gpupower-agent"
    untouched = site.on_both(slurm)
    earlier = site.start_job("")

    site.follow(section("install.md", WAYS[site.way]))
    assert site.on_both(slurm) == untouched
    assert set("".join(site.on_both(services)).split()) == {"0", "disabled"}
    assert "--timeline" in site.ask("man gpupower-job")

    site.follow(section("install.md", "3. Start the services"))
    observe, enforce = section("install.md", "A pilot")
    site.follow([observe, *section("install.md", "4. Tell Slurm")])
    site.ask("srun --gpus=1 --gpu-power-cap=500 true", "alice")
    assert not site.gpus.writes()
    site.follow([enforce, *section("install.md", "5. Check")])
    wait_until(lambda: not site.gpus.altered(), "the GPUs to be as found")
    site.end_job(earlier)

    job = site.start_job("--gpus=2 --gpu-power-profile=max-q")
    assert site.limits() == [850, 850, 1000, 1000]
    assert job in (site.shared / "own-prolog.log").read_text().split()
    before = site.on_both(services)
    if site.way != "source":
        site.folder = site.clone / "target/next"
    site.follow(section("upgrading.md", "Upgrading gpupower"))
    for then, now in zip(before, site.on_both(services), strict=True):
        assert (then != now, "enabled" in now) == (True, True)
    assert site.limits() == [850, 850, 1000, 1000]
    # Only the agent, inside its sandbox, can apply this.
    site.ask(f"gpupower set --job {job} --cap 600", "alice")
    assert site.limits() == [600, 600, 1000, 1000]
    site.end_job(job)
    assert not site.gpus.altered()
    report = json.loads(site.ask(f"gpupower job {job} --json", "alice"))
    assert ([gpu["limit_w"] for gpu in report["gpus"]], report["energy_j"] > 0) == ([600] * 2, True)

    job = site.start_job("--gpus=4 --gpu-power-cap=500")
    waiting = site.ask("sbatch --parsable --gpus=1 --gpu-power-cap=500 --wrap=true", "alice")
    *leave_slurm, remove = section("upgrading.md", "Uninstalling")
    assert "Slurm still uses gpupower" in site.follow([remove], check=False).stdout
    site.follow([*leave_slurm, remove])
    assert not site.gpus.changes(["limit_w", "requested_profiles", "persistence"])
    site.end_job(job)
    site.end_job(waiting)
    assert site.ask("srun --gpus=1 hostname", "alice") == "n1"
    assert "drain" not in site.ask("sinfo -ho %T")
    assert site.on_both("find /usr -name '*gpupower*'; pgrep gpupower") == ["", ""]


FIRST_SITE = """
apt-get install -y /first/gpupower_*.deb {server}
cat > /etc/gpupower/gpupower.toml <<EOF
[server]
url = "http://ctl:6840"
topology = "topology.toml"
EOF
echo '{topology}' > /etc/gpupower/topology.toml
cat /usr/share/gpupower/slurm.conf >> /etc/slurm/slurm.conf
cat /usr/share/gpupower/plugstack.conf >> /etc/slurm/plugstack.conf
systemctl enable --now {unit}
"""
FIRST_CHANGES = """
gpupower pool create research --budget 2kW
gpupower pool bindings add research physics
gpupower rg create --resource-group lab --external-id 1 --policy-bundle MaxQ
gpupower rg add --resource-group lab --entities n1:3
gpupower domain set rack --limit 2500W --for 2h
"""


@pytest.mark.parametrize("site", ["deb"], indirect=True)
@pytest.mark.parametrize("order", [("ctl", "n1"), ("n1", "ctl")], ids=" then ".join)
def test_the_upgrade_from_the_first_release_under_a_budget_and_a_cut(site, order):
    def shown(command):
        return json.loads(site.ctl.run(f"gpupower {command} --json", check=False).stdout)

    def stored():
        views = (f"job {ended} --timeline", "pool bindings list", "rg list")
        return [shown(view) for view in (*views, "events")]

    topology = one_rack(4100, "n1")
    for machine, server, unit in (
        (site.ctl, "/first/gpupower-server_*.deb", "gpupowerd"),
        (site.n1, "", "gpupower-agent"),
    ):
        machine.run(FIRST_SITE.format(server=server, topology=topology, unit=unit))
    site.ask("scontrol reconfigure")
    assert site.on_both("gpupower --version") == ["gpupower 0.1.0\n"] * 2
    wait_until(lambda: site.limits() == [200] * 4, "0.1.0's idle limits")
    ended = site.start_job("--gpus=1 --gpu-power-profile=max-q")
    site.end_job(ended)
    site.ask(FIRST_CHANGES)
    cut_from = len(site.gpus.events())
    # The cut leaves 2,400 W for the GPUs, so the first job is throttled.
    throttled = site.start_job("--gpus=2 -A physics --gpu-power-pool=research")
    capped = site.start_job("--gpus=1 --gpu-power-cap=500")
    wait_until(lambda: site.limits() == [200, 500, 850, 850], "the jobs' shares")
    then, upgraded_from = stored(), len(site.gpus.writes())

    # The manual has the controller first. The other order is an ordinary mistake.
    of_controller, of_others = section("upgrading.md", "Upgrading gpupower")
    for name in order:
        block = of_controller if name == "ctl" else of_others
        site.machines[name].run(block.text, folder=site.folder)
    assert "0.1.0" not in "".join(site.on_both("gpupower --version"))
    wait_until(lambda: shown("status")["healthy"], "a healthy cluster")

    # No job has lost a watt, even for a moment.
    assert site.limits() == [200, 500, 850, 850]
    assert site.gpus.writes()[upgraded_from:] == []
    assert narrowed(stored(), then) == then
    (cut,) = shown("domain list")["cuts"]
    assert (cut["limit_w"], cut["in_force"], cut["until_ms"] is not None) == (2500, True, True)
    site.end_job(capped)
    wait_until(lambda: site.limits() == [200, 200, 1000, 1000], "the freed watts")
    site.end_job(throttled)
    report = shown(f"job {throttled}")
    assert (report["pool"], report["partial"], report["energy_j"] > 0) == ("research", False, True)
    assert not overloads(site.gpus.events(), topology, {"rack": 2500}, since=cut_from)
    assert "drain" not in site.ask("sinfo -ho %T")

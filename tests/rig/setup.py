"""What a test asks of its cluster, and the files that follow from that and slurm-conf-examples/."""

import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomli_w

from rig import cgroups
from rig.gpus import Library, Timing
from rig.hooks import Hook
from rig.layout import Node, uniform_nodes
from rig.paths import BINARIES, EXAMPLES, SLURM_ROOT
from rig.sandbox import HOST_NAME

FIRST_SLURMD_PORT = 7001
# The hardware that the example slurm.conf and gres.conf describe.
EXAMPLE_NODES = uniform_nodes(2, gpus=4, model="B200")

# What many nodes on one machine need, and what makes short jobs start at once.
ONE_MACHINE = """
StateSaveLocation={folder}/spool/slurmctld
SlurmdSpoolDir={folder}/spool/%n
SlurmctldPidFile={folder}/spool/slurmctld/pid
SlurmdPidFile={folder}/spool/%n.pid
SlurmctldLogFile={folder}/log/slurmctld.log
SlurmdLogFile={folder}/log/slurmd-%n.log
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
MailProg=/bin/true
KillWait=2
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0,bf_interval=1
"""


@dataclass(frozen=True)
class Setup:
    # By default the examples' nodes: n1 and n2, with four B200 each.
    nodes: Sequence[Node] | None = None
    # By default each node's GPUs in the order of their minor numbers.
    gres_conf: str | None = None
    # Lines to add. One replaces any earlier line with the same key, or the same partition.
    slurm_conf: str = ""
    # TOML that is merged into the example.
    gpupower_toml: str = ""
    # TOML text, or a file to copy.
    topology: str | Path | None = None
    # More files, by their paths under /etc.
    etc: Mapping[str, str] = field(default_factory=dict)
    server: bool = True
    agents: bool = False
    plugin: bool = True
    # Whether the four hooks are gpupower-hook or /bin/true.
    hooks: bool = True
    # Whether Slurm keeps each job from the other GPUs' files, with cgroups.
    constrain_devices: bool = False
    library: Library = Library.CURRENT
    # What NVML's calls cost on every node.
    timing: Timing = field(default_factory=Timing)
    # A Debian tree whose Slurm and MUNGE run.
    slurm_root: Path = SLURM_ROOT
    # Where gpupower's programs and plugin are. The simulated NVML is always this build's.
    binaries: Path = BINARIES

    def hardware(self) -> Sequence[Node]:
        return EXAMPLE_NODES if self.nodes is None else self.nodes

    def etc_files(self, folder: Path, nvml_library: Path) -> dict[str, str]:
        topology = self._topology()
        return {
            "slurm/slurm.conf": self._slurm_conf(folder),
            "slurm/gres.conf": self._gres_conf(),
            "slurm/plugstack.conf": self._plugstack_conf(folder),
            "gpupower/gpupower.toml": self._gpupower_toml(folder, nvml_library, [*topology]),
            **{f"gpupower/{name}": text for name, text in topology.items()},
            **self.etc,
        }

    def _slurm_conf(self, folder: Path) -> str:
        example = _example("slurm.conf")
        node_line = re.search(r"^NodeName=.*", example, re.MULTILINE)
        assert node_line
        hooks = [f"{hook.key}={folder}/hooks/{hook.value}" for hook in Hook]
        lines = [
            *example.replace(node_line[0], self._node_lines(node_line[0])).splitlines(),
            *ONE_MACHINE.format(folder=folder).splitlines(),
            *(cgroups.SLURM_CONF.splitlines() if self.constrain_devices else ()),
            *hooks,
            *(line.strip() for line in self.slurm_conf.splitlines()),
        ]
        last = {_slurm_key(line): line for line in lines if line and not line.startswith("#")}
        return "\n".join(last.values()) + "\n"

    def _node_lines(self, example: str) -> str:
        address = f"NodeHostname={HOST_NAME} NodeAddr=127.0.0.1"
        if self.nodes is None:
            last_port = FIRST_SLURMD_PORT + len(EXAMPLE_NODES) - 1
            return f"{example} {address} Port=[{FIRST_SLURMD_PORT}-{last_port}]"
        size = " ".join(word for word in example.split()[1:] if not word.startswith("Gres="))
        return "\n".join(
            f"NodeName={node.name} {size} {address} Port={port} {_gres(node)}"
            for port, node in enumerate(self.nodes, FIRST_SLURMD_PORT)
        )

    def _gres_conf(self) -> str:
        if self.gres_conf is not None:
            return "".join(f"{line.strip()}\n" for line in self.gres_conf.splitlines())
        if self.nodes is None:
            return _example("gres.conf")
        return "".join(
            f"NodeName={node.name} Name=gpu Type={kind} "
            f"File=/dev/nvidia[{','.join(map(str, minors))}]\n"
            for node in self.nodes
            for kind, minors in node.minors_by_type().items()
        )

    def _plugstack_conf(self, folder: Path) -> str:
        example = _example("plugstack.conf").replace("/usr/local/lib/slurm", f"{folder}/bin")
        return example if self.plugin else ""

    def _topology(self) -> dict[str, str]:
        if isinstance(self.topology, Path):
            return {f"topology{self.topology.suffix}": self.topology.read_text()}
        return {} if self.topology is None else {"topology.toml": self.topology}

    def _gpupower_toml(self, folder: Path, nvml_library: Path, topology: Sequence[str]) -> str:
        config = tomllib.loads(_example("gpupower.toml"))
        config["state_dir"] = str(folder / "state")
        config["nvml"]["library"] = str(nvml_library)
        if topology:
            config["server"]["topology"] = topology[0]
        if not self.server:
            del config["server"]
        _merge(config, tomllib.loads(self.gpupower_toml))
        return tomli_w.dumps(config)


def _example(name: str) -> str:
    return (EXAMPLES / name).read_text()


def _slurm_key(line: str) -> str:
    key = line.partition("=")[0].lower()
    return line.split()[0] if key in ("nodename", "partitionname", "nodeset") else key


def _gres(node: Node) -> str:
    typed = [f"gpu:{kind}:{len(minors)}" for kind, minors in node.minors_by_type().items()]
    gres = ",".join(typed) if node.gres is None else node.gres
    return f"Gres={gres}" if gres else ""


def _merge(into: dict[str, Any], extra: Mapping[str, Any]) -> None:
    for key, value in extra.items():
        if isinstance(value, dict) and isinstance(into.get(key), dict):
            _merge(into[key], value)
        else:
            into[key] = value

"""Configurations to try on the checker and on Slurm: its own cases, and generated ones."""

import random
import re
from collections.abc import Callable
from dataclasses import dataclass

from rig.paths import REPOSITORY

CASES = REPOSITORY / "cli/tests/gres/cases"


@dataclass(frozen=True)
class Config:
    title: str
    files: dict[str, str]


def written() -> list[Config]:
    """The cases that are about files alone, but for those marked with `!`."""
    configs = []
    for name in ("config.txt", "syntax.txt", "valid.txt"):
        for case in f"\n{(CASES / name).read_bytes().decode()}".split("\n== ")[1:]:
            head, *parts = case.split("\n-- ")
            files = {part.partition("\n")[0]: part.partition("\n")[2] + "\n" for part in parts}
            if "\n! " not in head:
                configs.append(Config(head.splitlines()[0], files))
    return configs


def _gres_conf(dice: random.Random, kinds: list[tuple[str, int]]) -> list[str]:
    lines, first = [], 0
    for kind, count in kinds:
        minors, first = range(first, first + count), first + count
        start = dice.choice(["", "NodeName=g[1-2] ", "NodeName=g1,g2 "]) + "Name=gpu"
        start += f" Type={kind}" if kind else ""
        forms = [
            [f"{start} File=/dev/nvidia[{minors[0]}-{minors[-1]}]"],
            [f"{start} Count={count} Files={','.join(f'/dev/nvidia{it}' for it in minors)}"],
            [f"{start} File=/dev/nvidia{it}" for it in minors],
        ]
        lines += dice.choice(forms)
    # The trial's detected GPUs match every type, so they cannot stand beside lines of two.
    beside = lines if len(kinds) == 1 else []
    return dice.choice([lines, lines, ["AutoDetect=nvml"], ["AutoDetect=nvml", *beside]])


# Patterns and their replacements. Some break a configuration, and some only seem to.
SLIPS = [
    (r"(gpu:(?:\w+:)?)\d", r"\g<1>1"),
    (r"(gpu:(?:\w+:)?)\d", r"\g<1>5"),
    (r"gpu:l4", "gpu:L4"),
    (r"gpu:\w+:", "gpu:"),
    (r"(Gres=\S+)", r"\1(S:0-1)"),
    (r"(Gres=\S+)", r"\1,"),
    (r"(Gres=\S+)", r"\1,nic:1"),
    (r"(Gres=\S+)", r"\1,shard:8"),
    (r"(Gres=\S+)", r"\1,gpu:0"),
    (r" Gres=\S+", ""),
    (r"GresTypes=gpu", "GresTypes=gpu,gpu,"),
    (r"GresTypes=gpu", "GresTypes=mps,gpu"),
    (r"(GresTypes=\S+)", r"\1 MaxJobCount=99"),
    (r"GresTypes=\S+", ""),
    (r"Type=l4", "Type=L4"),
    (r"Type=l4", "Type=tesla"),
    (r" Type=\w+", ""),
    (r"Name=gpu", "Name=GPU"),
    (r"Name=gpu", "Name=gpu Type=t4"),
    (r"Name=gpu", "Name=gpu AutoDetect=nvml"),
    (r"Name=gpu", "Name=gpu Flags=nvidia_gpu_env"),
    (r"Name=gpu", "Name=gpu Links=0,1"),
    (r"Name=gpu", "Name=gpu Count=1"),
    (r" Name=gpu", ""),
    (r" Files?=\S+", ""),
    (r"(Files?=\S+)", r"\1 Cores=0"),
    (r"(Files?=\S+)", r"\1 Cores=0-1"),
    (r"(Files?=\S+)", r"\1 CPUs=0-63"),
    (r"(Files?=\S+)", r"\1\nName=gpus File=/dev/nvidia7"),
    (r"(Files?=\S+)", r"\1\nNodeName=g1 File=/dev/nvidia7"),
    (r"(Files?=\S+)", r"\1\nNodeName=old[1-9] Name=gpu File=/dev/nvidia*"),
    (r"(Files?=\S+)", r"\1\nNodeName=old1 Name=gpu Count=2 File=/dev/nvidia0"),
    (r"(Files?=\S+)", r"\1\nNodeName=DEFAULT Name=gpu File=/dev/nvidia7"),
    (r"(Files?=\S+)", r"\1\nAutoDetect=nvlm"),
    (r"(Files?=\S+)", r"\1\nName=nic Count=2"),
    (r"nvidia1", "nvidia0"),
    (r"AutoDetect=nvml", "AutoDetect=none"),
    (r"AutoDetect=nvml", "NodeName=g[1-2] AutoDetect=NVML"),
    (r"NodeName=g\[1-2\] Name", "NodeName=g[01-02] Name"),
    (r"(Sockets=\d)", r"\1 State=CLOUD"),
]

# These change nothing for Slurm.
RESPELLINGS: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (r"\b(Name|Type|File|Gres|GresTypes)=", lambda it: it[0].upper()),
    (r"\b(Name|Count|Gres)=", r"\1 = "),
    (r"\b(Type|File|Gres)=(\S+)", r'\1="\2"'),
    (r" (File|Gres)=", r" \\\n   \1="),
    (r"(?m)^(Name|NodeName)=", r"  \1="),
    (r"(?m)(?<=\d)$", " # two words"),
    (r" ", "\t"),
    (r"\n", "\r\n"),
]


def generated(seed: int) -> Config:
    dice = random.Random(seed)
    kinds = dice.choice([[("", 2)], [("l4", 1)], [("l4", 4)], [("l4", 2), ("a100", 2)]])
    gres = ",".join(f"gpu:{kind}:{count}".replace("::", ":") for kind, count in kinds)
    lines = [
        "SelectType=select/cons_tres",
        "GresTypes=gpu,shard",
        f"NodeName=g[1-2] Sockets=1 CoresPerSocket=2 Gres={gres}",
        "--",
        *_gres_conf(dice, kinds),
    ]
    text = "\n".join(lines) + "\n"
    for _ in range(dice.choice([1, 1, 1, 2])):
        slips = [it for it in SLIPS if re.search(it[0], text)]
        # Only a node can tell whether these agree with what AutoDetect finds.
        if "AutoDetect" in text:
            slips = [it for it in slips if not re.search("Cores|CPUs", it[1])]
        pattern, slip = dice.choice(slips)
        text = re.sub(pattern, slip, text, count=1)
    for pattern, respelling in dice.sample(RESPELLINGS, 2):
        text = re.sub(pattern, respelling, text)
    slurm_conf, gres_conf = re.split(r"--\r?\n", text)
    return Config(f"seed {seed}", {"slurm.conf": slurm_conf, "gres.conf": gres_conf})

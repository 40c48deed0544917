"""Fails if modules import each other in a circle, or a crate depends on one that it may not.

Modules are compared with their siblings, at every depth. A module and the modules inside it are one
unit, so they may use each other.
"""

import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]
# These run inside every job, and must not carry the server's state machine.
WITHOUT_LEDGER = ["gpupower-hook", "spank-gpupower"]

Module = tuple[str, ...]


def module_of(file: Path, source: Path) -> Module:
    parts = file.relative_to(source).with_suffix("").parts
    return parts[:-1] if parts[-1] in ("mod", "lib", "main") else parts


def imports(file: Path, module: Module) -> Iterator[Module]:
    code = re.sub(r"//.*", "", file.read_text().split("#[cfg(test)]\nmod tests {")[0])
    for start, path, names in re.findall(
        r"\b(crate::|(?:super::)+)((?:\w+::)*)(\w+|\{[^;]*)", code
    ):
        base = () if start == "crate::" else module[: -start.count("super")]
        for name in re.findall(r"(?<![\w:])\w+", names):
            yield (*base, *path.split("::")[:-1], name)


def circles(source: Path) -> Iterator[str]:
    files = {module_of(file, source): file for file in source.rglob("*.rs") if file.stem != "tests"}
    graphs: dict[Module, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for module, file in files.items():
        for used in imports(file, module):
            for depth, (own, other) in enumerate(zip(module, used, strict=False)):
                if own != other:
                    if used[: depth + 1] in files:
                        graphs[module[:depth]][own].add(other)
                    break
    for parent, graph in graphs.items():
        try:
            TopologicalSorter(graph).prepare()
        except CycleError as error:
            folder = source.joinpath(*parent).relative_to(REPOSITORY)
            yield f"{folder}: these import each other: {' -> '.join(reversed(error.args[1]))}"


def forbidden_dependencies() -> Iterator[str]:
    for package in WITHOUT_LEDGER:
        command = ["cargo", "tree", "--locked", "--edges=normal", "--package", package]
        if "gpupower-ledger" in subprocess.check_output(command, cwd=REPOSITORY, text=True):
            yield f"{package} depends on the ledger; move what it needs to libpower"


def main() -> int:
    sources = [*REPOSITORY.glob("*/src"), *REPOSITORY.glob("crates/*/src")]
    faults = [circle for source in sources for circle in circles(source)]
    faults += forbidden_dependencies()
    for fault in faults:
        print(fault, file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())

"""The manual's code blocks, for the tests that run them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rig.paths import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
BLOCK = re.compile(
    r"^(?P<heading>#+ [^\n]*)$"
    r"|(?P<notes>(?:^ *<!--[^\n]*-->\n+)*)^(?P<indent> *)```(?P<kind>\w*)\n(?P<text>.*?)^ *```$",
    re.MULTILINE | re.DOTALL,
)
COMMAND = re.compile(r"^(gpupower[\w-]*|srun|sbatch|salloc|make|curl|install) ", re.MULTILINE)
PROMPT = re.compile(r"^(\w*)\$ ", re.MULTILINE)


@dataclass(frozen=True)
class Step:
    """Shell code, who runs it, and the lines that the manual shows it printing."""

    code: str
    user: str = "root"
    shown: tuple[str, ...] = ()


@dataclass(frozen=True)
class Block:
    place: str
    heading: str
    kind: str
    text: str
    # The HTML comments just above it.
    notes: tuple[str, ...]

    def note(self, name: str) -> str | None:
        """What follows `name` in a comment such as `<!-- before: mkdir /backup -->`."""
        found = [note.removeprefix(name) for note in self.notes if note.startswith(name)]
        return found[0].lstrip(": ") if found else None

    def steps(self) -> list[Step]:
        if self.kind == "console":
            return list(_session(self.text))
        return [Step(self.text)] if self.kind == "sh" else []


def _session(text: str) -> Iterator[Step]:
    parts = PROMPT.split(text)[1:]
    for user, part in zip(parts[::2], parts[1::2], strict=True):
        code, *rest = part.splitlines()
        while code.endswith("\\"):
            code += "\n" + rest.pop(0)
        if here := re.search(r"<<-?'?(\w+)", code):
            end = rest.index(here[1]) + 1
            code, rest = "\n".join([code, *rest[:end]]), rest[end:]
        yield Step(code, user or "root", tuple(line for line in rest if line.strip(" .")))


def blocks(page: Path) -> list[Block]:
    source, heading, found = page.read_text(), "", []
    for match in BLOCK.finditer(source):
        if match["heading"]:
            heading = match["heading"].lstrip("# ")
            continue
        text = re.sub(f"(?m)^{match['indent']}", "", match["text"])
        guess = "console" if PROMPT.search(text) else "sh" if COMMAND.search(text) else "text"
        line = source.count("\n", 0, match.start("kind")) + 1
        notes = tuple(re.findall(r"<!-- *(.*?) *-->", match["notes"]))
        found.append(Block(f"{page.name}:{line}", heading, match["kind"] or guess, text, notes))
    return found


def section(page: str, heading: str) -> list[Block]:
    """The blocks right under a heading of a page in docs/."""
    found = [it for it in blocks(REPOSITORY / "docs" / page) if it.heading == heading]
    assert found, f"{page} has no code under {heading!r}"
    return found


def unseen(step: Step, printed: str) -> list[str]:
    """The lines that the manual shows and the step did not print, numbers and spacing aside."""

    def shape(line: str) -> str:
        return " ".join(re.sub(r"\d+(\.\d+)?", "0", line).split())

    lines = [shape(line) for line in printed.splitlines()]
    patterns = {
        it: ".*".join(map(re.escape, re.split(r" ?\.\.\. ?", shape(it)))) for it in step.shown
    }
    return [it for it in step.shown if not any(re.fullmatch(patterns[it], line) for line in lines)]

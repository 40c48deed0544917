"""Replays the simulated NVML's log against a topology. It shares no code with gpupower."""

import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from rig.gpus import Event


def _watts(text: str | float) -> Fraction:
    number = str(text).removesuffix("W")
    return Fraction(number[:-1]) * 1000 if number.endswith("k") else Fraction(number)


def _hosts(names: str) -> list[str]:
    if span := re.fullmatch(r"(.*)\[(\d+)-(\d+)\]", names):
        prefix, first, last = span.groups()
        return [f"{prefix}{it:0{len(first)}}" for it in range(int(first), int(last) + 1)]
    return [names]


@dataclass(frozen=True)
class Overload:
    """A raise, and a domain above it that was over its limit afterwards."""

    write: Event
    domain: str
    load_w: float
    limit_w: float


class Wiring:
    """A topology in the TOML form, in exact fractions."""

    def __init__(self, topology: str) -> None:
        document = tomllib.loads(topology)
        self._domains = {domain["name"]: domain for domain in document["domain"]}
        self._nodes = {name: it for it in document["nodes"] for name in _hosts(it["names"])}

    def limits(self) -> dict[str, Fraction]:
        return {name: _watts(it["limit"]) for name, it in self._domains.items() if "limit" in it}

    def above(self, node: str) -> set[str]:
        return set(self._ancestors(self._nodes.get(node, {})))

    def worst_load(self, domain: str, gpus_w: Mapping[str, Fraction]) -> Fraction:
        """For a redundant domain, the highest load when any one other domain is lost."""
        others = self._domains.keys() - {domain} if self._domains[domain].get("redundant") else ()
        return max(self._load(domain, gpus_w, lost) for lost in (None, *others))

    def _ancestors(self, child: Mapping[str, Any]) -> Iterator[str]:
        for parent in child.get("parents", []):
            yield parent
            yield from self._ancestors(self._domains[parent])

    def _is_live(self, domain: str, lost: str | None) -> bool:
        parents = self._domains[domain].get("parents")
        return domain != lost and (not parents or any(self._is_live(it, lost) for it in parents))

    def _share(self, child: Mapping[str, Any], parent: str, lost: str | None) -> Fraction:
        parents = child.get("parents", [])
        live = [it for it in parents if self._is_live(it, lost)] or parents
        return Fraction(1, len(live)) if parent in live else Fraction(0)

    def _load(self, domain: str, gpus_w: Mapping[str, Fraction], lost: str | None) -> Fraction:
        load = _watts(self._domains[domain].get("base_load", 0))
        for name, node in self._nodes.items():
            own = _watts(node.get("base_load", 0)) + gpus_w.get(name, 0)
            load += own * self._share(node, domain, lost)
        for name, child in self._domains.items():
            if share := self._share(child, domain, lost):
                efficiency = Fraction(str(child.get("efficiency", 1)))
                load += self._load(name, gpus_w, lost) / efficiency * share
        return load


def is_raise(event: Event) -> bool:
    """Whether a client of NVML lifted a limit."""
    return event.cause == "nvml" and event.what == "limit_w" and event.new > event.old


def overloads(
    events: Sequence[Event], topology: str, cuts: Mapping[str, float] | None = None, since: int = 0
) -> list[Overload]:
    """Judges the raises from `events[since]` on. `cuts` replace their domains' limits."""
    wiring = Wiring(topology)
    limits = wiring.limits() | {name: Fraction(watts) for name, watts in (cuts or {}).items()}
    gpus: dict[str, dict[str, Fraction]] = {}
    found = []
    for at, event in enumerate(events):
        if event.what != "limit_w":
            continue
        gpus.setdefault(event.node, {})[event.uuid] = Fraction(event.new or 0)
        if at >= since and is_raise(event):
            gpus_w = {node: sum(it.values(), Fraction(0)) for node, it in gpus.items()}
            for domain in sorted(wiring.above(event.node) & limits.keys()):
                if (load := wiring.worst_load(domain, gpus_w)) > limits[domain]:
                    found.append(Overload(event, domain, float(load), float(limits[domain])))
    return found

"""Side-by-side timing for the benchmarks."""

import statistics
from collections.abc import Callable, Mapping


def interleaved(rounds: int, cases: Mapping[str, Callable[[], float]]) -> dict[str, list[float]]:
    """Takes one measurement of each case a round, in rotating order, so that drift hits all."""
    names = list(cases)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            samples[name].append(cases[name]())
    return samples


def print_ratios(
    title: str, seconds: Mapping[str, list[float]], at_most: float | None = None
) -> None:
    """Compares each case's median with that of the first."""
    baseline = next(iter(seconds))
    print(f"\n{title}: median (range) of {len(seconds[baseline])}")
    for name, samples in seconds.items():
        median = statistics.median(samples)
        line = f"  {name:<24}{median:7.3f} s ({min(samples):.3f}-{max(samples):.3f})"
        if name != baseline:
            ratio = median / statistics.median(seconds[baseline])
            line += f"  {ratio:.2f}x" + (f", {verdict(ratio, at_most)}" if at_most else "")
        print(line, flush=True)


def verdict(value: float, at_most: float) -> str:
    return f"{'within' if value <= at_most else 'OVER'} the target of {at_most:.3g}"

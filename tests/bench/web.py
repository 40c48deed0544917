"""The web page with 100,000 GPUs, beside the same page with 800, in headless Chromium.

gpupowerd, HTTP, MUNGE and the browser are real. The agents and their GPUs are simulated by
tests/fleet, which shares this machine's cores. Each time runs from the action to the drawn answer.
"""

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from playwright.sync_api import Page

from rig import Cluster
from rig.browser import Tab, chromium, login_link
from rig.fleet import NODES_PER_RACK, fleet_setup, start_fleet
from rig.measure import verdict

SMALL_RACKS = 10
ROUNDS = 7
QUICK_MS = 500
NEXT_FRAME_SHOWS = """async ([part, text]) => {
  await new Promise(requestAnimationFrame);
  return [...document.querySelectorAll(part)].some((it) => it.textContent.includes(text));
}"""


@contextmanager
def site(racks: int) -> Iterator[Cluster]:
    with Cluster(fleet_setup(racks)) as cluster:
        fleet, _ = start_fleet(cluster, "--stay")
        assert fleet.stdout
        assert json.loads(fleet.stdout.readline())["settled"], "the fleet never settled"
        yield cluster


def timed(page: Page, act: Callable[[], object], part: str, text: str) -> float:
    started = time.perf_counter()
    act()
    while not page.evaluate(NEXT_FRAME_SHOWS, [part, text]):
        assert time.perf_counter() - started < 60, f"{part} never showed {text!r}"
    return time.perf_counter() - started


def tour(tab: Tab, nodes: int, times: dict[str, list[float]]) -> None:
    """Every step waits for figures that show the whole cluster to have been searched."""
    page, gpus, last = tab.page, f"{nodes * 8:,}", f"node{nodes - 1:05}"
    search, button = page.get_by_role("searchbox"), partial(page.locator, "button")
    steps: list[tuple[str, Callable[[], object], str, str]] = [
        ("open the overview", partial(tab.go, ""), ".tile", gpus),
        ("open the grid", partial(tab.go, "gpus"), ".pager", f"50 of {gpus}"),
        ("next page", button(has_text="Next").click, ".pager", f"100 of {gpus}"),
        (
            "select all nodes",
            button(has_text="Select all").click,
            ".selection",
            f"{nodes:,} nodes selected",
        ),
        ("search for a node", partial(search.fill, last), ".pager", "8 of 8"),
        ("open the details", button(has_text=f"{last}:7").click, ".pane", "UUID"),
        ("search that finds all", partial(search.fill, "node b200"), ".pager", f"of {gpus}"),
        ("search that finds none", partial(search.fill, "0123456789abcdef"), ".empty", "No GPU"),
        ("open the jobs", partial(tab.go, "jobs"), "table", "alice"),
    ]
    for name, act, part, text in steps:
        times.setdefault(name, []).append(timed(page, act, part, text))


def measure(racks: int) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {}
    with site(racks) as cluster, chromium(cluster) as browser:
        tab = Tab(browser, login_link(cluster))
        tab.page.get_by_role("banner").wait_for()
        tab.go("pools")
        for _ in range(ROUNDS):
            tour(tab, racks * NODES_PER_RACK, times)
        assert not tab.errors, tab.errors
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=12_500, help="agents of 8 GPUs, in tens")
    racks = max(parser.parse_args().nodes // NODES_PER_RACK, SMALL_RACKS)
    print(f"{__doc__}\nMedian of {ROUNDS} in milliseconds, on {os.cpu_count()} cores", flush=True)
    small, large = measure(SMALL_RACKS), measure(racks)
    sizes = [f"{size * NODES_PER_RACK * 8:,} GPUs" for size in (SMALL_RACKS, racks)]
    print(f"{'':<24}{sizes[0]:>14}{sizes[1]:>14}")
    for name in small:
        few, many = (statistics.median(times[name]) * 1000 for times in (small, large))
        print(f"{name:<24}{few:14.0f}{many:14.0f}  {many / few:.1f}x, {verdict(many, QUICK_MS)}")


if __name__ == "__main__":
    main()

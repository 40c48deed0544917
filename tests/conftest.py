"""The fixtures that start private clusters."""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import pytest

from rig import Cluster, Setup

LOG_LINES = 40
CLUSTERS = pytest.StashKey[list[Cluster]]()
FAILED = pytest.StashKey[bool]()


@pytest.fixture
def start_cluster(request: pytest.FixtureRequest) -> Iterator[Callable[..., Cluster]]:
    """Takes the fields of `Setup`. A test that passes must leave its clusters clean."""
    clusters: list[Cluster] = []
    request.node.stash[CLUSTERS] = clusters
    with ExitStack() as running:

        def start(**setup: Any) -> Cluster:  # noqa: ANN401
            clusters.append(running.enter_context(Cluster(Setup(**setup))))
            return clusters[-1]

        yield start
        for cluster in clusters:
            if cluster.expect_clean and not request.node.stash.get(FAILED, False):
                try:
                    cluster.check_clean()
                except Exception:
                    print(_log_tails(cluster))
                    raise


@pytest.fixture
def cluster(start_cluster: Callable[..., Cluster]) -> Cluster:
    """The cluster of slurm-conf-examples/."""
    return start_cluster()


@pytest.fixture(params=[True, False], ids=["server", "alone"])
def start_either(
    request: pytest.FixtureRequest, start_cluster: Callable[..., Cluster]
) -> Callable[..., Cluster]:
    """`start_cluster` for a test that runs twice: with the server and without."""
    return partial(start_cluster, server=request.param)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.failed and report.when == "call":
        item.stash[FAILED] = True
        for cluster in item.stash.get(CLUSTERS, []):
            report.sections.append(("Cluster logs", _log_tails(cluster)))
    return report


def _log_tails(cluster: Cluster) -> str:
    return "\n".join(
        f"{name}: {line}"
        for name, text in cluster.logs().items()
        for line in text.splitlines()[-LOG_LINES:]
    )

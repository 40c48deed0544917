"""A pytest plugin for `make test-cgroup-v2`, which must not pass without having tested v2."""

import pytest

from rig import cgroups


def pytest_sessionstart() -> None:
    if cgroups.version() != 2:
        raise pytest.UsageError("this machine has cgroup v1")


def pytest_sessionfinish(session: pytest.Session) -> None:
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if reporter and reporter.stats.get("skipped"):
        reporter.write_line("\nA skipped test counts as a failure here.")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED

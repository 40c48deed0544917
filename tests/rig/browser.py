"""Headless Chromium, inside a private cluster's network."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import Browser, ConsoleMessage, Page, expect, sync_playwright

from rig.cluster import Cluster
from rig.sandbox import HOST_NAME
from rig.waiting import TIMEOUT_S

QUIET = ["--disable-gpu", "--disable-quic", "--no-proxy-server"]
# The browser has the cluster's network, but not its /etc/hosts.
HOSTS = f"--host-resolver-rules=MAP {HOST_NAME} 127.0.0.1, MAP * ~NOTFOUND"


class Tab:
    """A page in a browser profile of its own, with all that went wrong in it."""

    def __init__(self, browser: Browser, url: str) -> None:
        context = browser.new_context(viewport={"width": 1360, "height": 860})
        context.set_default_timeout(TIMEOUT_S * 1000)
        self.page: Page = context.new_page()
        self.errors: list[str] = []
        self.requests: list[str] = []
        self.page.on("pageerror", lambda error: self.errors.append(str(error)))
        self.page.on("console", self._note)
        self.page.on("request", lambda request: self.requests.append(request.url))
        self.page.goto(url)

    def _note(self, message: ConsoleMessage) -> None:
        # A refusal's status is logged too, and the page shows those itself.
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            self.errors.append(message.text)

    def go(self, address: str) -> Page:
        self.page.goto(f"{self.page.url.partition('#')[0]}#/{address}")
        return self.page


def login_link(cluster: Cluster, user: str = "root", *options: str) -> str:
    return cluster.run("gpupower", "web", *options, user=user).stdout.strip()


@contextmanager
def chromium(cluster: Cluster) -> Iterator[Browser]:
    """It can reach nothing but the cluster's loopback."""
    program = shutil.which("chromium")
    assert program, "chromium is not on PATH; `make test` installs it"
    expect.set_options(timeout=TIMEOUT_S * 1000)
    with cluster.sandbox.network():
        driver = sync_playwright().start()
    try:
        yield driver.chromium.launch(executable_path=program, args=[*QUIET, HOSTS])
    finally:
        driver.stop()

"""Headless Chromium, inside a private cluster's network."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import Browser, ConsoleMessage, Locator, Page, expect, sync_playwright

from rig.cluster import Cluster
from rig.sandbox import HOST_NAME
from rig.sandbox_init import add_address
from rig.waiting import TIMEOUT_S

QUIET = ["--disable-gpu", "--disable-quic", "--no-proxy-server"]
# Under this name the server is reached at an address that is not loopback, as from another machine.
AFAR, AFAR_ADDRESS = "afar", "192.0.2.1"
# The browser has the cluster's network, but not its /etc/hosts.
HOSTS = (
    f"--host-resolver-rules=MAP {HOST_NAME} 127.0.0.1, MAP {AFAR} {AFAR_ADDRESS}, MAP * ~NOTFOUND"
)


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


def press(page: Page, *buttons: str) -> None:
    """Goes through the open dialog."""
    for name in buttons:
        page.get_by_role("dialog").get_by_role("button", name=name, exact=True).click()


def confirm(page: Page, button: str, outcome: str) -> None:
    press(page, button)
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text(outcome)
    press(page, "Close")


def rows(page: Page, table: str) -> Locator:
    return page.get_by_role("table", name=table, exact=True).locator("tbody tr")


def region(page: Page, name: str) -> Locator:
    return page.get_by_role("region", name=name, exact=True)


def login_link(cluster: Cluster, user: str = "root", *options: str) -> str:
    return cluster.run("gpupower", "web", *options, user=user).stdout.strip()


@contextmanager
def chromium(cluster: Cluster) -> Iterator[Browser]:
    """It can reach nothing but the cluster's loopback."""
    program = shutil.which("chromium")
    assert program, "chromium is not on PATH; `make test` installs it"
    expect.set_options(timeout=TIMEOUT_S * 1000)
    with cluster.sandbox.network():
        add_address("lo:2", AFAR_ADDRESS)
        driver = sync_playwright().start()
    try:
        yield driver.chromium.launch(executable_path=program, args=[*QUIET, HOSTS])
    finally:
        driver.stop()

import os
import shutil
from contextlib import ExitStack

import pytest

from tests.server.page.users import User

# Counts the pieces that the page hands to the loudspeaker, and their samples.
LISTENER = """
window.played = [];
const start = AudioBufferSourceNode.prototype.start;
AudioBufferSourceNode.prototype.start = function (when) { played.push(this.buffer.length); start.call(this, when); };
"""


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    path = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert path, "Install Chromium, or set CHROMIUM to its path."
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", *quiet])


@pytest.fixture
def visit(browser):
    """Opens a server's page. The test fails on a script's error, or on a request to any other site."""
    faults = []

    def visit(url, by_keyboard=False, script=""):
        size = {"width": 340 if by_keyboard else 1200, "height": 800}
        context = contexts.enter_context(browser.new_context(viewport=size))
        context.set_default_timeout(60_000)
        context.on("weberror", lambda error: faults.append(error.error))
        context.on("console", lambda entry: "Content Security Policy" in entry.text and faults.append(entry.text))
        context.on("request", lambda sent: sent.url.startswith((url, "blob:", "data:")) or faults.append(sent.url))
        context.add_init_script(LISTENER + script)
        return User(context.new_page(), url, by_keyboard)

    with ExitStack() as contexts:
        yield visit
    assert not faults


@pytest.fixture
def by_keyboard():
    """At a phone's width, too. Tests marked `both_ways` also run with a mouse at a desk."""
    return True


@pytest.fixture
def server(start):
    return start(max_characters=200, max_upload_mib=1)


@pytest.fixture
def user(server, visit, by_keyboard):
    return visit(server.url, by_keyboard)

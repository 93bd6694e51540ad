"""Debian's chromium on the two UIs. `make screenshots` keeps the pictures that tests take."""

import os
import shutil
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

MILLISECONDS = 90_000
# Neither UI may need the internet, and chromium must not call home.
LOOPBACK_ONLY = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


@contextmanager
def chromium():
    if not (program := shutil.which("chromium")):
        pytest.skip("needs chromium")
    expect.set_options(timeout=MILLISECONDS)
    with sync_playwright() as playwright:
        arguments = [LOOPBACK_ONLY, "--no-proxy-server"]
        yield playwright.chromium.launch(executable_path=program, args=arguments)


def sign_in(page, links_file):
    for link in Path(links_file).read_text().split():
        page.goto(link, wait_until="commit")
        page.wait_for_url(lambda url: "sign-in" not in url, wait_until="commit")
    look_away(page)


def screenshot(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.wait_for_timeout(4000)  # for animations
        picture = Image.open(BytesIO(page.screenshot())).convert("RGB")
        picture.quantize(dither=Image.Dither.NONE).save(Path(folder) / f"{name}.png", optimize=True)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def choose(page, action):
    """From the menu of a flow run's page, which then asks to confirm."""
    button(page, "Open menu").first.click()
    page.get_by_role("menuitem", name=action, exact=True).click()
    page.get_by_role("alertdialog").get_by_role("button", name=action).last.click()


def follow(page, name):
    """Go where a link leads, in this tab."""
    link = page.get_by_role("link", name=name).first
    page.goto(link.evaluate("link => link.href"))


def open_summary(page, run_page):
    page.goto(run_page)
    follow(page, "/artifacts/artifact/")


def submit(page):
    """Submit a run form, and return the flow run's id."""
    with page.expect_response("**/create_flow_run") as answer:
        button(page, "Submit").click()
    assert answer.value.ok, answer.value.text()
    return answer.value.json()["id"]


def look_away(page):
    """A run's graph keeps a core busy where there is no GPU to draw it."""
    page.goto("about:blank")

import shutil

import pytest

from tests.support import browser
from tests.support.cli import write_config
from tests.support.runs import kto_rows, kto_settings, write_rows
from tests.support.serving import Serving


@pytest.fixture(scope="package")
def served(tmp_path_factory, llada, empty_databases):
    """One `serve` for all the tests. It has the config `nightly`, which reads a folder."""
    folder = tmp_path_factory.mktemp("work", numbered=False)
    settings = kto_settings(folder, llada) | {"name": "nightly", "store": {}}
    settings["train"]["lora"] = {"r": 2}
    settings["data"]["train"] = "inbox"
    settings["schedule"] = {"cron": "0 2 29 2 *"}
    write_rows(folder / "inbox/monday.jsonl", kto_rows(12, seed=7))
    shutil.copytree(empty_databases, folder / "home")
    with Serving(folder, write_config(folder, settings)) as serving:
        yield serving


@pytest.fixture
def serving(served, monkeypatch):
    monkeypatch.setenv("VLMFLOW_HOME", str(served.home))
    return served


@pytest.fixture(scope="package")
def chromium():
    with browser.chromium() as running:
        yield running


@pytest.fixture
def page(chromium, served, tmp_path):
    with chromium.new_context(viewport={"width": 1280, "height": 860}) as context:
        context.set_default_timeout(browser.MILLISECONDS)
        browser.sign_in(page := context.new_page(), served.report["sign_in"])
        yield page
        page.screenshot(path=tmp_path / "last.png")  # for whoever debugs a failure

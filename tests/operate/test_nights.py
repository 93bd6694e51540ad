"""A night that is held back, and a rollback, as they look in the browser."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import follow, look_away, open_summary, screenshot, submit
from tests.support.cli import wait_for, write_config
from tests.support.nights import Nights
from tests.support.webhook import webhook
from vlmcore.models.source import export_notes
from vlmcore.store.moving import entry_of

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("serve")]


def test_a_bad_night_is_held_back_and_a_champion_is_rolled_back(serving, page, terse):
    folder, prefect = serving.folder / "words", serving.prefect
    nights = Nights(folder, terse, export=str(folder / "served"))
    nights.settings |= {"name": "words", "store": {}}
    first, second = nights.night("AB"), nights.night("CD")
    nights.add("flipped", "ABCD", range(30, 78), shift=1)

    def in_production():
        version = serving.mlflow.get_model_version_by_alias("words", "champion")
        return version.tags["vlmflow.run"], export_notes(folder / "served")["trained_as"][-1]

    with webhook(prefect) as (block, messages):
        config = write_config(folder, nights.settings | {"notify": block})
        flow_run = prefect.start("config-file/run-a-file", path=str(config))
        assert prefect.wait(flow_run)["name"] == "HeldBack"
    bad = serving.record(flow_run)
    assert len(messages) == 1 and f"It is worse than {second.run}" in messages[0]
    about = {"resource": {"id": [f"prefect.flow-run.{flow_run}"]}}
    about["event"] = {"name": ["prefect.flow-run.HeldBack"]}  # which an automation can wait for
    wait_for(lambda: prefect.post("/events/filter", filter=about)["total"], seconds=60, every=1)
    assert in_production() == (second.run, entry_of(second.model))

    page.goto(f"{serving.report['prefect']}/deployments")
    for name in ("nightly", "retry", "rollback", "sweep"):
        expect(page.get_by_role("link", name=name, exact=True).first).to_be_visible()
    page.goto(f"{serving.report['prefect']}/runs")
    expect(page.get_by_text("HeldBack").first).to_be_visible()
    open_summary(page, bad.prefect_url)
    expect(page.get_by_role("heading", name=f"{bad.run}: held back")).to_be_visible()
    expect(page.get_by_role("cell", name="test.jsonl row 1", exact=True)).to_be_visible()
    expect(page.get_by_role("cell", name="flipped.jsonl")).to_be_visible()
    assert prefect.summary(flow_run).split("\n\n")[1].startswith("**Held back. It is worse")
    screenshot(page, "held-back")

    follow(page, "Every night of words")
    expect(page.get_by_text(f"words@champion is {second.run}").first).to_be_visible()
    expect(page.locator("img[src^='data:image/png']").first).to_be_visible()
    screenshot(page, "nights")
    nights_page = page.url
    follow(page, "Each champion and each night")
    expect(page.get_by_role("cell", name="held back, worse").first).to_be_visible()
    page.goto(nights_page)
    follow(page, "Roll it back")
    expect(page.get_by_role("textbox", name="name", exact=True)).to_have_value("words")
    rollback = submit(page)
    look_away(page)
    assert prefect.wait(rollback)["name"] == "RolledBack"
    assert in_production() == (first.run, entry_of(first.model))
    page.goto(nights_page)
    expect(page.get_by_text(f"words@champion is {first.run}").first).to_be_visible()
    look_away(page)

    again = prefect.start("promote/promote", run=bad.run)
    assert prefect.wait(again)["name"] == "HeldBack"
    assert f"than {first.run}" in serving.record(again).promotion["reason"]

"""A teacher and its student, started and repaired in the browser."""

from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.browser import button, follow, look_away, open_summary, submit
from tests.support.cli import vlmflow, write_config
from tests.support.nights import Nights, word_rows
from tests.support.runs import carry_out, write_rows
from vlmcore.store.root import Store

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("serve")]


def test_a_pipeline_runs_from_its_form_and_a_teachers_shard_is_repaired(serving, page, terse):
    folder, prefect = serving.folder / "taught", serving.prefect
    nights = Nights(folder, terse, guards=[str(folder / "guard.jsonl")])
    nights.add("labels", "ABCD", range(11, 27))  # which no other test's model has learned
    write_rows(folder / "guard.jsonl", word_rows("AB", range(90, 94)))
    asked = [{"question": row["question"]} for row in word_rows("ABCD", range(30, 46))]
    student = {"recipe": "distill", "data": {"train": str(write_rows(folder / "x.jsonl", asked))}}
    student["distill"] = {"teacher": "@teacher", "answers": "teacher", "max_new_tokens": 3}
    settings = nights.settings | {"name": "taught", "stages": [{"name": "teacher"}, student]}
    settings["precompute"] = {"shard_rows": 32, "retries": 0}

    # A rehearsal in another store shows where the teacher's second shard will go.
    rehearsal = carry_out(settings, "stages.distill.train.max_steps=1").recipe
    shard = sorted((rehearsal.step("teacher").job().table.entry.folder / "shards").iterdir())[1]
    obstacle = Store(serving.home / "store").root / shard.relative_to(rehearsal.store.root)
    obstacle.parent.mkdir(parents=True)
    obstacle.write_text("in the way")

    vlmflow("deploy", write_config(folder, settings | {"store": {}}))
    deployment = prefect.deployment("distill/taught")["id"]
    page.goto(f"{serving.report['prefect']}/deployments/deployment/{deployment}")
    button(page, "Run").click()
    page.get_by_role("menuitem", name="Custom run").click()
    flow_run = submit(page)
    look_away(page)
    assert prefect.wait(flow_run)["type"] == "FAILED"
    record = serving.record(flow_run)
    assert record.step("teacher.train").state == "completed"
    [failed] = [name for name, state in prefect.tasks(flow_run) if state == "FAILED"][:1]

    obstacle.unlink()
    open_summary(page, record.prefect_url)
    follow(page, f"Run {failed} alone")
    alone = submit(page)
    look_away(page)
    assert prefect.wait(alone)["name"] == "Unfinished"
    assert prefect.tasks(alone) == [(failed, "COMPLETED")] and failed.startswith("teacher/")
    open_summary(page, serving.record(alone).prefect_url)
    follow(page, "Finish the run")
    rest = submit(page)
    look_away(page)
    assert prefect.wait(rest)["name"] == "Completed"
    finished = serving.record(rest)
    assert finished.run == record.run and Path(finished.model).is_dir()
    assert [check["passed"] for check in finished.promotion["checks"]] == [True, True]
    open_summary(page, finished.prefect_url)
    for step in ("teacher.train", "train"):
        expect(page.get_by_role("cell", name=step, exact=True).first).to_be_visible()

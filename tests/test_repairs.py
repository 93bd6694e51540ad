"""What a retry does to a run, to its name and to its page, and what that page says."""

import os

import pytest
from typer.testing import CliRunner

from tests.evaluation.test_models import ROWS
from tests.recipes.test_dpo import with_reward
from tests.support.cli import invoke
from tests.support.runs import carry_out, kto_rows, kto_settings, retry, start, write_rows
from tests.support.vision import write_pictures
from vlmcore.errors import DamagedError, RunError
from vlmcore.store.names import Names
from vlmcore.store.root import Store
from vlmcore.store.runs import Runs
from vlmflow.cli.main import app
from vlmflow.tasks import executor
from vlmflow.tasks.reporting import flow_monitor
from vlmflow.tasks.reporting.summary import Summary
from vlmflow.tasks.runs.run import Run

BROKEN = (
    "def reward(answer, row):\n    return -sum(answer.encode()) / (row['weight_of_row'] != 3)\n"
)
MENDED = "def reward(answer, row):\n    return sum(answer.encode())\n"
SHARDS = "precompute.shard_rows=2", "precompute.retries=0"


@pytest.fixture
def failed(tmp_path, tiny):
    """The settings and the record of a run whose reward failed in one shard, and is now mended."""
    run = start(settings := with_reward(tmp_path, tiny("llama"), BROKEN), *SHARDS)
    with pytest.raises(RunError, match="score/0001 failed"):
        executor.carry_out(run)
    (tmp_path / "own.py").write_text(MENDED)
    return settings, run.record


def page(outcome):
    return Summary(outcome.recipe.store, outcome.record, None).text()


def test_a_task_runs_alone_with_the_mended_reward_and_nothing_keeps_an_old_score(tmp_path, failed):
    settings, record = failed
    alone = retry(tmp_path / "store", record.run, task="score/0001").record
    assert (alone.step("score").rows_computed, alone.outcome) == (2, "unfinished")
    finished = retry(tmp_path / "store", record.run)
    assert (finished.computed["sample"], finished.computed["score"]) == (0, 4)
    afresh = carry_out(settings, *SHARDS)
    assert afresh.trained == [] and afresh.record.model == finished.record.model


def test_a_later_task_waits_for_what_the_mended_reward_must_score_again(tmp_path, tiny):
    first = carry_out(with_reward(tmp_path, tiny("llama"), MENDED), until="reference")
    (tmp_path / "own.py").write_text(MENDED.replace("sum", "-sum"))
    with pytest.raises(RunError, match="score has to be done again first"):
        retry(tmp_path / "store", first.record.run, task="reference/0000")


def test_a_run_that_has_made_its_model_keeps_its_reward(tmp_path, tiny):
    first = carry_out(with_reward(tmp_path, tiny("llama"), MENDED), until="train")
    (tmp_path / "own.py").write_text(BROKEN)
    again = retry(tmp_path / "store", first.record.run)
    assert again.trained == [] and again.record.model == first.record.model


def test_finishing_an_older_run_leaves_the_name_to_the_newer(tmp_path, failed):
    settings, older = failed
    newer, names = carry_out(settings), Names(Store(tmp_path / "store"))
    assert "dpo@latest meant this run" in page(newer)
    finished = retry(tmp_path / "store", older.run)
    assert finished.record.made and f"meant the newer run {newer.record.run}" in page(finished)
    assert names.find("dpo@latest").run == names.all()["dpo@latest"].run == newer.record.run


def test_the_same_command_makes_a_failed_run_the_latest(tmp_path, failed):
    settings, older = failed
    carry_out(settings)
    (tmp_path / "own.py").write_text(BROKEN)
    again = carry_out(settings, "precompute.max_failed_rows=2", until="train")
    assert again.record.run == older.run == Names(again.recipe.store).find("dpo@latest").run


def test_a_page_on_which_a_new_run_began_is_no_longer_the_old_ones(tmp_path, failed, monkeypatch):
    (settings, older), runs = failed, Runs(Store(tmp_path / "store"))
    newer = carry_out(settings, until="prepare").record
    for record, pages in ((older, ("first", "shared")), (newer, ("shared",))):
        for own in pages:
            record.begin_attempt(own, "")
        runs.save(record)
    run = Run.replay(Store(tmp_path / "store"), older.run, None, ())
    monkeypatch.setenv("PREFECT__RUNTIME__FLOW_RUN__ID", "third")
    flow_monitor.FlowMonitor().begin(run)
    assert (run.record.earlier_flow_runs, run.record.flow_run) == (["first"], "third")


def test_the_page_lists_the_newest_files_first(tmp_path, llada):
    for day, (name, count) in enumerate([("monday", 5), ("friday", 3)]):
        path = write_rows(tmp_path / f"inbox/{name}.jsonl", kto_rows(count, seed=day))
        os.utime(path, (86400 * day,) * 2)
    settings = kto_settings(tmp_path, llada) | {"data": {"train": str(tmp_path / "inbox")}}
    listed = "| friday.jsonl | train | 3 | 1970-01-02 00:00 |\n| monday.jsonl | train | 5 |"
    assert listed in page(carry_out(settings, until="prepare"))


def test_the_page_of_predict_shows_the_first_answers_as_text(tmp_path, vlm):
    write_pictures(tmp_path)
    rows = write_rows(tmp_path / "rows.jsonl", [{"question": "Is *a* | b?"}, *ROWS[:2]])
    settings = {"recipe": "predict", "model": {"path": str(vlm("own:qwen3_vl"))}}
    own = {"data": {"eval": str(rows)}, "predict": {"out": str(tmp_path / "out.jsonl")}}
    shown = page(carry_out(settings | own, "predict.max_new_tokens=2"))
    assert "| row | question | prediction |\n|---|---|---|\n| rows.jsonl row 1 | " in shown
    assert r"Is \*a\* \| b?" in shown


def test_status_lists_the_newest_runs_and_the_store_counts_their_records(tmp_path, llada):
    outcome = carry_out(kto_settings(tmp_path, llada) | {"store": {}}, until="prepare")
    runs, before = Runs(outcome.recipe.store), invoke("store", "ls")["runs_bytes"]
    for number in range(34):
        runs.save(outcome.record.model_copy(update={"run": f"copy-{number:04}"}))
    few, every = (CliRunner().invoke(app, ["status", *flags]).stdout for flags in ([], ["--all"]))
    assert (few.count("completed"), every.count("completed")) == (30, 35)
    assert "the 5 older runs" in few and len(invoke("status")["runs"]) == 35
    assert invoke("store", "ls")["runs_bytes"] > 30 * before


def test_a_run_mends_the_manifest_of_rows_that_it_reuses(tmp_path, llada):
    settings = kto_settings(tmp_path, llada)
    settings["data"]["eval"] = str(write_rows(tmp_path / "eval.jsonl", kto_rows(4, seed=1)))
    first = carry_out(settings).record
    for path in tmp_path.glob("store/data/*/manifest.json"):
        path.write_text(path.read_text()[:50])
    with pytest.raises(DamagedError, match="`vlmflow run` mends"):
        retry(tmp_path / "store", first.run)
    again = carry_out(settings).record
    assert again.step("prepare").state == "reused"
    assert again.step("evaluate").scores == first.step("evaluate").scores

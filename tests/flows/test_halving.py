"""`sweep --halving`: a paused run goes on as if unbroken, and only the best do."""

import json
import re
from pathlib import Path

import pytest
import torch

from tests.soak import subjects
from tests.support.cli import invoke, report, vlmflow, write_config
from tests.support.runs import Outcome, carry_out, kto_rows, kto_settings, start, write_rows
from vlmcore.config.operation import SWEEP_TAG
from vlmcore.models.features import image_key
from vlmcore.steps.train import Train
from vlmflow.tasks.halving import Standing, going_on, standing_of


@pytest.mark.parametrize("recipe", ["sft", "dpo", "grpo", "distill", "monet"])
def test_a_run_that_pauses_at_each_rung_ends_with_its_unbroken_weights(tmp_path, vlm, recipe):
    settings = getattr(subjects, recipe)(tmp_path, vlm) | {"tracking": {"tags": {SWEEP_TAG: "a"}}}
    settings["train"] |= {"max_steps": 5, "lora": {"dropout": 0.2}}
    if recipe == "dpo":  # so that the validation row's answers differ
        settings["dpo"] |= {"temperature": 5.0, "answers": 6}
    unbroken = carry_out(settings, f"store.path={tmp_path}/unbroken")
    last, names = unbroken.recipe.steps_of(Train)[-1].name, set()
    for share, step in ((1 / 9, 1), (1 / 3, 2), (1 / 3, 2)):
        run = start(settings, f"store.path={tmp_path}/paused")
        run.share = share
        record = Outcome(run).record
        assert record.error == f"its sweep stopped it after step {step} of 5"
        assert standing_of(record, run.store, share).value is not None
        names.add(record.run)
    finished = carry_out(settings, f"store.path={tmp_path}/paused")
    assert names == {finished.record.run} and finished.record.step(last).resumed_from == 2
    torch.testing.assert_close(finished.weights(last), unbroken.weights(last), atol=0, rtol=0)


def test_a_run_pauses_though_an_earlier_attempt_was_killed_in_a_later_step(tmp_path, vlm):
    settings = subjects.sweep(tmp_path, vlm) | {"tracking": {"tags": {SWEEP_TAG: "a"}}}
    run = start(settings, "train.max_steps=3", f"store.path={tmp_path}/store")
    run.runs.task_journal(run.record.run).append({"name": "evaluate/0000", "state": "running"})
    run.share = 1 / 3
    assert Outcome(run).record.outcome == "stopped"


def test_a_rung_stores_the_features_of_the_images_that_it_judges_on(tmp_path, vlm):
    settings = subjects.sft(tmp_path, vlm) | {"tracking": {"tags": {SWEEP_TAG: "a"}}}
    rows = [{"image": f"{n}.png", "question": "What?", "answer": f"a {n}"} for n in range(3)]
    settings["data"]["train"] = str(write_rows(tmp_path / "train.jsonl", rows))
    changes = "train.max_steps=3", "precompute.image_features=true", f"store.path={tmp_path}/store"
    run = start(settings, *changes)
    run.share = 1 / 3
    job = Outcome(run).recipe.step("train").job()
    images = [image_key(image) for row in job.validation for image in row["images"]]
    assert images and all(found is not None for found in job.features.find(images))


def test_losses_compete_only_if_they_are_weighted_alike(tmp_path, llada):
    settings = kto_settings(tmp_path, llada, kto_rows(40)) | {
        "tracking": {"tags": {SWEEP_TAG: "a"}}
    }
    settings["data"]["eval"] = str(write_rows(tmp_path / "eval.jsonl", kto_rows(4, seed=1)))

    def terms(change):
        run = start(settings, change)
        run.share = 1 / 3
        return standing_of(Outcome(run).record, run.store, run.share).terms

    assert (
        terms("seed=1") == terms("train.learning_rate=1e-2") != terms("elbo_kto.lambda_desirable=2")
    )


def test_the_best_third_go_on_among_runs_whose_figures_mean_the_same():
    losses = [Standing("loss", value, "a") for value in (3.0, None, 1.0, 2.0)]
    assert going_on(losses) == [False, False, True, True]
    rewards = [Standing("reward", value, "b") for value in (0.5, 0.5, 0.1)]
    assert going_on([*losses[:3], *rewards, None]) == [False, False, True, True, True, False, True]


@pytest.mark.slow
def test_the_command_stops_the_worse_runs_and_each_can_be_finished(tmp_path, llada, prefect_api):
    settings = kto_settings(tmp_path, llada, kto_rows(40))
    settings["train"]["max_steps"] = 9
    config, grid = write_config(tmp_path, settings), "train.learning_rate=1e-5,1e-3,1e-1"
    assert "data.eval_share" in vlmflow("sweep", config, grid, "--halving", status=2).stderr

    settings["data"]["eval"] = str(write_rows(tmp_path / "eval.jsonl", kto_rows(8, seed=1)))
    settings["compute"] = {"devices": 2, "strategy": "fsdp"}
    done = vlmflow("sweep", write_config(tmp_path, settings), grid, "--halving", "--json")
    fates = re.findall(r" (goes on|stops): its validation \w+ is \d", done.stderr)
    assert sorted(fates) == ["goes on", "stops", "stops"]
    swept = json.loads(done.stdout)
    winner, *others = swept["runs"]
    assert (winner["rank"], winner["outcome"], swept["error"]) == (1, "completed", None)
    assert [run["left_out"] for run in others] == ["was stopped after step 3 of 9"] * 2
    store = ("--store", tmp_path / "store")
    assert len(invoke("status", *store)["runs"]) == 3

    (leftover := Path(winner["model"]).with_name(".tmp-killed")).touch()
    again = report("sweep", config, grid, "--halving")
    assert not leftover.exists()
    assert [run["run"] for run in again["runs"]] == [run["run"] for run in swept["runs"]]
    assert report(
        "retry", others[0]["run"], "compute.devices=1", "compute.strategy=single", *store
    )["model"]

"""A store in format 2 opens whole, and its keys still find what it holds."""

import shutil
from pathlib import Path

import pytest

from tests.compatibility.test_format_1 import settings_of
from tests.support.cli import invoke
from tests.support.runs import (
    assert_same_training,
    carry_out,
    final_weights,
    retry,
    starting_weights,
    trainer,
)

RATE = 0.3


@pytest.fixture
def stored(stored):
    """Format 1's model and rows, with what format 2's first release wrote of them: a finished run
    with a pin, a stage at `RATE` that stopped one step after its best, and the answers of
    `predict`. Never write it anew."""
    shutil.rmtree(stored / "store")
    return shutil.copytree(Path(__file__).with_name("format-2"), stored, dirs_exist_ok=True)


def test_every_file_checks_and_a_pin_finds_its_run(stored):
    assert invoke("store", "verify", "--store", stored / "store")["damaged"] == []
    report = invoke("status", "stored@v1", "--store", stored / "store")
    assert report["verdict"].startswith("auc on 4 held-out rows: 0.500 before")
    assert report["steps"][2]["best"]["last_step"] == 4


def test_a_retry_and_the_same_predictions_compute_nothing(stored):
    outcome, settings = retry(stored / "store", "stored-3a67"), settings_of(stored)
    assert (outcome.computed, outcome.trained) == ({"bref": 0, "evaluate": 0}, [])
    own = {"recipe": "predict", "model": {"path": "stored@v1"}, "store": settings["store"]}
    own |= {"data": {"eval": settings["data"]["eval"]}, "predict": {"max_new_tokens": 3}}
    assert carry_out(own, f"predict.out={stored}/again.jsonl").computed == {"predict": 0}
    unmarked = (stored / "again.jsonl").read_bytes().replace(b', "prediction_cut": true', b"")
    assert unmarked == (stored / "predicted.jsonl").read_bytes()


def test_its_checkpoint_resumes_with_its_best_step(stored):
    """Its held-out rows chose the step, so only the rows that its run prepared lead to it."""
    recipe = retry(stored / "store", "stored-3a67").recipe
    recipe.config.train.learning_rate = RATE
    running = trainer(recipe)
    assert (running.step, running.best.step) == (3, 2)
    running.train()
    resumed = {name: weight.clone() for name, weight in final_weights(recipe).items()}
    shutil.rmtree(recipe.step("train").job().entry.folder)
    trainer(recipe).train()
    assert_same_training(resumed, final_weights(recipe), starting_weights(recipe), 0.02)

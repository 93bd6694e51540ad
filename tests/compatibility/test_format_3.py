"""A store in format 3 opens whole, and its checkpoint's pieces resume in one process."""

import shutil
from pathlib import Path

import pytest

from tests.compatibility.test_format_1 import settings_of
from tests.support.cli import invoke
from tests.support.runs import assert_same_training, carry_out, prepared, starting_weights, trainer

RATE = "train.learning_rate=2e-3"


@pytest.fixture
def stored(stored):
    """Format 1's model and rows, with a stage at `RATE` that two ranks under `zero3` stopped after
    step 2. Never write it anew."""
    shutil.rmtree(stored / "store")
    return shutil.copytree(Path(__file__).with_name("format-3"), stored, dirs_exist_ok=True)


def test_its_checkpoint_resumes_to_the_weights_of_an_unbroken_run(stored):
    assert invoke("store", "verify", "--store", stored / "store")["damaged"] == []
    settings = settings_of(stored)
    assert trainer(prepared(settings, RATE)).step == 2
    resumed = carry_out(settings, RATE)
    weights = {name: x.clone() for name, x in resumed.weights().items()}
    shutil.rmtree(stored / "store")
    unbroken = carry_out(settings, RATE)
    assert resumed.computed["bref"] == 0
    assert_same_training(weights, unbroken.weights(), starting_weights(unbroken.recipe), 0.02)

"""A store of a65e6c3, whose runs took defaults that have since changed."""

import shutil
from pathlib import Path

import pytest

import vlmflow
from tests.support.cli import invoke
from tests.support.runs import carry_out, retry

AS_IT_WAS = {
    "sft": ("train.learning_rate=1e-5", "train.global_batch=64"),
    "dpo": ("train.learning_rate=1e-6", "train.global_batch=64", "dpo.loss=sigmoid"),
}


@pytest.fixture
def stored(tmp_path):
    """A finished run of each config, and one of `dpo` at a `beta` of 0.2 that stopped before it
    trained. Never write it anew."""
    return shutil.copytree(Path(__file__).with_name("a65e6c3"), tmp_path / "stored")


def settings_of(stored, recipe):
    return vlmflow.load_config(stored / f"{recipe}.yaml").model_dump(mode="json")


def test_every_file_checks_and_its_runs_read(stored, tmp_path):
    store = "--store", stored / "store"
    assert invoke("store", "verify", *store)["damaged"] == []
    assert invoke("status", "dpo@latest", *store)["verdict"].startswith("reward_accuracy on 4")
    invoke("export", "sft@latest", tmp_path / "exported", *store)
    assert (tmp_path / "exported/model.safetensors").exists()


@pytest.mark.parametrize("recipe", AS_IT_WAS)
def test_its_model_serves_where_the_resolved_values_are_the_same_and_only_there(stored, recipe):
    assert carry_out(settings_of(stored, recipe), *AS_IT_WAS[recipe], until="train").trained == []
    today = carry_out(settings_of(stored, recipe), until="train")
    assert today.trained == ["train"] and not any(today.computed.values())


def test_a_retry_takes_the_settings_of_its_record(stored):
    outcome = retry(stored / "store", "unfinished-6ee0")
    key = outcome.recipe.step("train").job().entry.description
    assert outcome.trained == ["train"] and "dpo.loss" not in key
    assert (key["train.learning_rate"], key["train.global_batch"], key["dpo.beta"]) == (
        1e-6,
        64,
        0.2,
    )

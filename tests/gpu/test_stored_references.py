"""`dpo` and `distill` in bfloat16, where training must round as its stored table did."""

import pytest

from tests.recipes.test_distill import distill_settings
from tests.recipes.test_dpo import dpo_settings
from tests.support.runs import carry_out
from tests.support.vision import write_own_qwen

BF16 = "model.dtype=bfloat16"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_own_qwen(tmp_path_factory.mktemp("wide"), width=256)


def test_dpo_starts_at_its_reference_and_learns_the_pairs(tmp_path, model):
    outcome = carry_out(dpo_settings(tmp_path, model), BF16, "train.epochs=3")
    assert outcome.curve("margin_abs")[0] < 0.2
    assert outcome.record.step("evaluate").metrics["reward_accuracy"] > 0.8


@pytest.mark.parametrize("online", ["false", "true"])
def test_a_model_is_no_distance_from_itself_as_a_teacher(tmp_path, model, online):
    settings = distill_settings(tmp_path, model, model, answers="teacher")
    outcome = carry_out(settings, BF16, f"distill.online={online}")
    assert abs(outcome.curve("kl")[0]) < 0.01 and outcome.curve("top_token_agreement")[0] > 0.8

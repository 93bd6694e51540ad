"""`chair_dpo` on a GPU."""

import math

import pytest
import torch

from tests.kernels.test_dpo import branched, separate_attention
from tests.support.chair import (
    chair_settings,
    detecting,
    preference_rows,
    question,
    write_detector,
)
from tests.support.runs import carry_out
from tests.support.vision import write_own_qwen
from vlmcore.hardware import local_device
from vlmcore.kernels.attention import Call

BF16 = "model.dtype=bfloat16"


@pytest.mark.parametrize("kv_heads", [16, 2])
def test_branched_flash_attention_equals_separate_sequences_in_float32(kv_heads):
    torch.manual_seed(0)
    prompts, branches, call = [600, 2, 130], [[0, 200, 41], [], [1, 77, 150]], Call(0, 0.3)
    tokens = sum(prompts) + sum(map(sum, branches))
    states = [
        (torch.randn(tokens, heads, 128, device=local_device()) / 2).bfloat16().requires_grad_()
        for heads in (16, kv_heads, kv_heads)
    ]
    found = branched(prompts, branches, states[0].device)(*states, call)
    expected = separate_attention([x.float() for x in states], prompts, branches, call).bfloat16()
    upstream = torch.randn_like(found)
    torch.testing.assert_close(
        [found, *torch.autograd.grad(found, states, upstream)],
        [expected, *torch.autograd.grad(expected, states, upstream)],
        atol=0.08,
        rtol=0.03,
    )


@pytest.mark.real_gpu
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_bfloat16_starts_at_ln_2_and_follows_float32(tmp_path, family):
    model = write_own_qwen(tmp_path / "model", family, width=128)
    settings = chair_settings(tmp_path, model, held_out=preference_rows())
    common = ("train.epochs=2", "train.eval_every=epoch", "compute.activation_checkpointing=true")
    exact, rounded = (carry_out(settings, *common, *more) for more in ([], [BF16]))
    assert rounded.curve("loss")[0] == pytest.approx(math.log(2), abs=0.02)
    assert rounded.curve("loss") == pytest.approx(exact.curve("loss"), abs=0.05)
    found, expected = (
        outcome.recipe.step("evaluate").results().metrics for outcome in (rounded, exact)
    )
    assert found["loss"] < 0.68
    for name in ("loss", "xe", "xe_before"):
        assert found[name] == pytest.approx(expected[name], abs=0.05)


def test_every_step_runs_from_images_and_questions(tmp_path):
    model, rows = write_own_qwen(tmp_path / "model", width=128), list(map(question, range(8)))
    changes = (*detecting(write_detector(tmp_path / "detector")), "chair_dpo.keep_ties=true")
    outcome = carry_out(chair_settings(tmp_path, model, rows[:6], rows[6:]), *changes, BF16)
    assert outcome.computed == {"detect": 3, "sample": 6, "score": 6, "reference": 6, "evaluate": 4}
    assert outcome.curve("loss")[0] == pytest.approx(math.log(2), abs=0.03)
    assert outcome.recipe.step("evaluate").results().metrics["answer_words"] > 0

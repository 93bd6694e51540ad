"""Rows that begin alike, through flash attention over copies of what they share."""

import torch

from tests.support.models import WORDS
from tests.support.runs import assert_same_training, prepared
from tests.support.vision import sft_settings, turn
from vlmcore.steps.imitation.objective import SftPack, score


def test_the_gradient_is_that_of_the_rows_taken_singly(tmp_path, vlm, gpu):
    asked = [[turn("system", " ".join(WORDS)), turn("user", n % 2, WORDS[n])] for n in range(6)]
    rows = [{"messages": [*own, turn("assistant", "a cat")]} for own in asked]
    recipe = prepared(sft_settings(tmp_path, vlm("own:qwen3_vl"), rows))
    model = recipe.family.load(recipe.source, "bfloat16").to(gpu).requires_grad_()

    def gradient(packs):
        model.zero_grad()
        losses = [score(model, SftPack.of(recipe.processing, own))[0].sum() for own in packs]
        torch.stack(losses).sum().backward()
        named = model.named_parameters()
        return {name: x.grad.float().cpu() for name, x in named if x.grad is not None}

    rows = list(recipe.rows()["train"])
    assert SftPack.of(recipe.processing, rows).pack.prefixes().shares_tokens
    assert_same_training(gradient([rows]), gradient([[row] for row in rows]), tolerance=0.05)

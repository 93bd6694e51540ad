import math

import pytest
import torch
from transformers import AutoModelForImageTextToText

from tests.support.chair import chair_settings, preference_rows
from tests.support.runs import assert_same_training, carry_out, prepared, starting_weights
from tests.support.vision import FAMILIES, turn
from vlmcore.data.rows import Image, Turn
from vlmcore.recipes.chair_dpo.config import ChairDpo
from vlmcore.recipes.chair_dpo.objective import loss_of
from vlmcore.steps.preference.objective import Labels

PUBLISHED = [
    {
        "policy": [[-50, -61.5], [-20, -18]],
        "reference": [[-52, -60], [-19, -19]],
        "score": [[0, 0.25], [0.5, 0.1]],
        "method": {"beta": 0.2, "tau": 300},
        "xe": [0, 0],
        "loss": 0.458101,
    },
    {
        "policy": [[-50, -61.5, -40, -44], [-20, -18, -33, -25]],
        "reference": [[-52, -60, -41, -40], [-19, -19, -30, -26]],
        "score": [[0.2, 0, 0.25, 0.5], [0.1, 0.4, 0.11, 0.3]],
        "method": {"beta": 0.2, "tau": 10, "xe_weight": 0.05},
        "xe": [1.5, 2.25],
        "loss": 0.894383,
    },
    {
        "policy": [[-5, -6, -7]],
        "reference": [[-6, -6, -6]],
        "score": [[0.3, 0.301, 0.9]],
        "method": {"beta": 0.1, "tau": 300},
        "xe": [0],
        "loss": 0.644397,
    },
]


@pytest.mark.parametrize("case", PUBLISHED)
def test_the_loss_has_the_published_values(case):
    policy, reference, score, xe = (
        torch.tensor(case[name], dtype=torch.float64)
        for name in ("policy", "reference", "score", "xe")
    )
    labels = Labels(reference, score, torch.full_like(xe, 7)[:, None])
    terms = loss_of(ChairDpo(**case["method"])).terms(
        torch.cat([-7 * xe[:, None], policy], 1), labels
    )
    assert terms["loss"].mean().item() == pytest.approx(case["loss"], abs=1e-6)


@pytest.mark.parametrize(
    "family", [pytest.param(f, marks=pytest.mark.xdist_group(f)) for f in FAMILIES]
)
def test_a_shared_prompt_equals_the_stock_models_separate_passes(tmp_path, vlm, family):
    prompts = [[turn("user", 1, "What?")], [turn("user", 2, 0, "Compare these.")]]
    replies = [["a cat", "two dogs, 41 birds", "no"], ["", "red", "a tall tree", ""]]
    rows = [
        {"id": 0, "messages": messages, "target": target, "answers": answers}
        for messages, (target, *answers) in zip(prompts, replies, strict=True)
    ]
    recipe = prepared(chair_settings(tmp_path, vlm(family), rows))
    processing, examples = recipe.processing, list(recipe.prepared["train"].examples)
    model = recipe.family.load(recipe.source, "float32").requires_grad_()
    stock = AutoModelForImageTextToText.from_pretrained(vlm(family), dtype=torch.float32)
    seen = []
    model.language_model.layers[0].register_forward_hook(
        lambda _, a, out: seen.append(out.shape[1])
    )

    found = model.reply_log_probs(processing.replies(examples, targets=True))

    assert seen == [sum(example["tokens"] for example in examples)]
    expected = torch.zeros_like(found)
    for row, (example, texts) in enumerate(zip(examples, replies, strict=True)):
        images = example["images"]
        asked = Turn("user", (*[Image("")] * len(images), example["question"]))
        for column, text in list(enumerate(texts))[0 if texts[0] else 1 :]:
            whole, _ = processing.encode([asked, Turn("assistant", (text,))], images).fitted(10**6)
            ids, target = torch.from_numpy(whole.ids)[None], torch.from_numpy(whole.target)
            inputs = processing.pack([whole.ids], images).pixels
            if family.startswith("qwen"):
                inputs["mm_token_type_ids"] = (ids == processing.image_id).long()
            loss = stock(input_ids=ids, **inputs, labels=ids.masked_fill(~target, -100)).loss
            expected[row, column] = -loss * target.sum()
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-5)
    upstream = torch.randn(found.shape, generator=torch.Generator().manual_seed(0)) / 10
    found.backward(upstream)
    expected.backward(upstream)
    torch.testing.assert_close(
        {name: weight.grad for name, weight in model.network.named_parameters()},
        {name: weight.grad for name, weight in stock.named_parameters()},
        atol=2e-4,
        rtol=1e-3,
    )


def test_training_starts_at_ln_2_and_learns_the_preferences(tmp_path, vlm):
    settings = chair_settings(tmp_path, vlm("own:qwen3_vl"), held_out=preference_rows())
    outcome = carry_out(settings, "train.epochs=6", "train.learning_rate=1e-2")
    assert outcome.curve("loss")[0] == pytest.approx(math.log(2), abs=1e-5)
    assert outcome.curve("margin_abs")[0] < 1e-4
    assert min(outcome.curve("score_rejected")[:2]) > max(outcome.curve("score_chosen"))
    metrics = outcome.recipe.step("evaluate").results().metrics
    assert metrics["loss"] < 0.6 and metrics["reward_accuracy"] > 0.8


def test_the_cross_entropy_term_teaches_the_target(tmp_path, vlm):
    settings = chair_settings(tmp_path, vlm("own:qwen3_vl"), held_out=preference_rows())
    outcome = carry_out(settings, "chair_dpo.xe_weight=2", "train.global_batch=7", "train.epochs=3")
    metrics, [xe, *_] = outcome.recipe.step("evaluate").results().metrics, outcome.curve("xe_loss")
    assert xe == pytest.approx(metrics["xe_before"], abs=1e-4) and metrics["xe"] < xe - 0.01
    assert outcome.curve("loss")[0] == pytest.approx(math.log(2) + 2 * xe, abs=1e-4)


def test_packing_and_checkpointing_do_not_change_the_weights(tmp_path, vlm):
    tight = ("compute.pack_tokens=1", "compute.activation_checkpointing=true")
    one, other = (
        carry_out(chair_settings(tmp_path / name, vlm("own:qwen2_5_vl")), *changes)
        for name, changes in (("a", ()), ("b", tight))
    )
    assert_same_training(other.weights(), one.weights(), starting_weights(one.recipe))

"""Monet's `vlpo`, on a model that has learned to open latent blocks."""

from dataclasses import replace

import pytest
import torch

from tests.recipes.test_monet_generation import ROWS, taught  # noqa: F401
from tests.support import ranks
from tests.support.cli import invoke, steps, write_config
from tests.support.monet import MARK
from tests.support.runs import (
    assert_same_training,
    carry_out,
    curve,
    final_weights,
    prepared,
    starting_weights,
    write_rows,
)
from tests.support.vision import turn
from vlmcore.config.compute import Compute
from vlmcore.config.loading import build_config
from vlmcore.kernels.latent_visibility import Role
from vlmcore.models.export.folder import generation_settings
from vlmcore.recipes.monet.structure import Structure

SECOND_TURN = {"data": [*ROWS[1]["data"], turn("user", "What?"), turn("assistant", "a")]}


@pytest.fixture
def settings(taught, tmp_path):  # noqa: F811
    settings, recipe = taught
    (tmp_path / "own.py").write_text("def size(answer, row):\n    return sum(answer.encode())\n")
    rows = str(write_rows(tmp_path / "rows.jsonl", [*ROWS, {"metadata": {}} | SECOND_TURN]))
    vlpo = {"reward": ["boxed", f"{tmp_path}/own.py:size"], "max_accuracy": None, "sigma": 0.5}
    vlpo |= {"group": 3, "prompts": 4, "global_batch": 2, "temperature": 1.5, "epochs": 2}
    vlpo |= {"latent_size": 4, "max_new_tokens": 16, "learning_rate": 1e-3}
    given = {"model": str(recipe.step("stage3").job().model_folder)}
    return settings | {
        "data": {"train": rows, "eval": rows, "image_root": str(recipe.store.root.parent)},
        "store": {"path": str(tmp_path / "store")},
        "monet": settings["monet"] | {"stage3": given, "vlpo": vlpo},
    }


def plain_log_probs(model, rollouts, row, sample):
    """One whole sequence, in which roles go by the tokens and nothing is shared."""
    processing, view, start = rollouts.processing, rollouts.view, len(row["prompt_ids"])
    pack = processing.pack([row["prompt_ids"] + sample.ids], row["images"])
    roles, left = list(row["prompt_roles"]), []
    for token in sample.ids:
        opens = processing.tokenizer.convert_ids_to_tokens(token) == "<abs_vis_token>"
        left = left or ([Role.LATENT_START, *[Role.LATENT] * 4, Role.LATENT_END] * opens)
        roles.append(left.pop(0) if left else Role.ANSWER)
    roles, inputs = (
        torch.tensor(roles),
        model.embed(replace(pack, image_places=pack.image_places[pack.image_places < start])),
    )
    inputs.embeds[roles == Role.LATENT] = sample.latents
    structure = Structure(
        pack.lengths, roles, (roles == Role.LATENT_START).cumsum(0), view.visibility
    )
    states, found = model.decode(inputs, structure.attention(model)).last, []
    for place in range(start, len(roles)):
        if roles[place] == Role.LATENT:
            found.append(-(inputs.embeds[place] - states[place - 1]).square().sum() / (2 * 0.5**2))
        elif roles[place] != Role.LATENT_END:
            found.append(
                (model.head(states[place - 1]) / 1.5).log_softmax(-1)[pack.input_ids[place]]
            )
    return torch.stack(found)


@pytest.mark.parametrize("hides", [False, True])
def test_log_probs_and_gradient_equal_a_plain_loop(settings, monkeypatch, hides):
    changes = ["monet.hide_latents=true", "monet.stage3.hide_question_images=true"] * hides
    step = prepared(settings, *changes).step("vlpo")
    job, rollouts = step.job(), step.rollouts()
    model, rows = job.load(), [rollouts.asked(row) for row in job.examples]
    seeds, compute = [range(n, n + 3) for n in range(4)], Compute(pack_tokens=99, answers_at_once=5)
    groups = rollouts.draw(model, rows, seeds, compute)
    chunks = [x for own in zip(rows, groups, strict=True) for x in rollouts.chunks(*own, 999)]
    pairs = [(chunk, sample) for chunk in chunks for sample in chunk["samples"]]
    assert sum(MARK in sample.text for _, sample in pairs) > 2
    sampled = torch.tensor([x for _, sample in pairs for x in sample.sampled])
    found = rollouts.log_probs(model, rollouts.collate(chunks))
    torch.testing.assert_close(found, sampled, atol=1e-4, rtol=0)

    weight = model.language_model.layers[0].mlp.up_proj.weight
    weight.add_(0.05 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0)))
    weight.requires_grad_()
    found = rollouts.log_probs(model, rollouts.collate(chunks))
    expected = torch.cat([plain_log_probs(model, rollouts, *pair) for pair in pairs])
    assert (found[sampled == 0] < -1e-3).any()
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)
    gradients = (torch.autograd.grad(own.sum(), weight) for own in (found, expected))
    torch.testing.assert_close(*gradients, atol=1e-2, rtol=1e-2)


def test_it_follows_stage_3_and_its_model_keeps_its_latent_size(settings, tmp_path):
    outcome = carry_out(settings, "train.lora={r: 2}")
    assert (
        outcome.trained == ["vlpo"] and outcome.record.model == outcome.record.step("vlpo").output
    )
    gaps = outcome.curve("ratio_gap", "vlpo")
    assert max(gaps[::2]) < 1e-4 < min(gaps[1::2])
    assert min(outcome.curve("latent_share", "vlpo")) > 0
    assert generation_settings(outcome.recipe.step("vlpo").model())["monet"]["latent_size"] == 4
    evaluated = outcome.record.step("evaluate")
    assert [own["model"] for own in evaluated.scores["models"]] == ["before", "stage3", "after"]
    asked = "What is it?", "--image", f"{settings['data']['image_root']}/1.png"
    store = "--store", settings["store"]["path"], "--max-new-tokens=40"
    [own] = [sample for sample in evaluated.samples if sample["question"].endswith("What is it?")]
    invoke("export", "monet@latest", exported := tmp_path / "exported", *store[:2])
    for model in ("monet@latest", exported):
        assert invoke("generate", model, *asked, *store)["text"] == own["answer"]


def test_it_is_off_unless_given_and_changes_no_earlier_stage(taught, tmp_path):  # noqa: F811
    settings, recipe = taught
    assert "vlpo" not in [step.name for step in recipe.steps]
    (tmp_path / "own.py").write_text("def size(answer, row):\n    return 1\n")
    with_it = prepared(settings, f"monet.vlpo.reward={tmp_path}/own.py:size")
    assert with_it.step("stage3").job().is_finished()
    with_lora = "train.lora={}", f"monet.vlpo.reward={tmp_path}/own.py:size"
    planned = steps(invoke("plan", write_config(tmp_path, settings), *with_lora))["vlpo"]
    assert not planned["warnings"] and planned["training"]["learning_rate"] == pytest.approx(1e-4)
    config = build_config(settings, ["monet.vlpo={}", "train.keep_best=ce"])
    own, vlpo = config.stage_settings("vlpo"), config.monet.vlpo
    assert (own.rate, own.batch, own.keep_best) == (1e-6, 16, "reward")
    assert (vlpo.latent_size, vlpo.sigma, vlpo.max_accuracy, vlpo.weights) == (
        10,
        10,
        0.6,
        [0.9, 0.1],
    )


@pytest.mark.slow
@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize(("strategy", "lora"), [("zero3", "{r: 2}"), ("fsdp", "null")])
def test_two_ranks_equal_one_process(settings, tmp_path, two_ranks, strategy, lora):
    changes = f"train.lora={lora}", "monet.vlpo.global_batch=1", "monet.vlpo.epochs=1"
    changes += ("monet.vlpo.prompts=2",)
    expected = carry_out(settings, *changes, f"store.path={tmp_path}/one", until="vlpo")
    recipe = prepared(settings, *changes)
    two_ranks.run(ranks.train, settings, *changes, f"compute.strategy={strategy}", step="vlpo")
    for name in ("reward", "grad_norm"):
        assert curve(recipe, name, "vlpo") == pytest.approx(expected.curve(name, "vlpo"), rel=5e-3)
    start = starting_weights(recipe, "vlpo")
    assert_same_training(final_weights(recipe, "vlpo"), expected.weights("vlpo"), start, 0.02)

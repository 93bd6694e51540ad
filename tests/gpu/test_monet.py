"""Monet on a GPU in bfloat16."""

import pytest
import torch

from tests.support import vision
from tests.support.monet import STAGES, monet_rows, monet_settings, row
from tests.support.runs import carry_out, prepared
from vlmcore.hardware import local_device
from vlmcore.kernels.latent_visibility import Role
from vlmcore.recipes.monet.generation import LatentDecoder
from vlmcore.recipes.monet.rollout import Rollout

BF16 = "model.dtype=bfloat16"


@pytest.fixture(scope="module", params=["qwen2_5_vl", "qwen3_vl"])
def model(request, tmp_path_factory):
    return vision.write_own_qwen(tmp_path_factory.mktemp("model"), request.param, width=128)


@pytest.mark.parametrize("stage", ["stage2", "stage3"])
@torch.no_grad()
def test_the_rollout_agrees_with_the_cpus(tmp_path, model, stage):
    recipe = prepared(monet_settings(tmp_path, model), "monet.hide_latents=true")
    view, found = recipe.views[stage], []
    pack, structure = view.pack(list(recipe.prepared["train"].examples))
    for dtype, device in (("float32", "cpu"), ("bfloat16", local_device())):
        loaded = recipe.family.load(recipe.base, dtype).to(device)
        inputs = loaded.embed(pack)
        rollout = Rollout(loaded, inputs, structure)
        replayed = rollout.replay(rollout.latents, (), structure.where(Role.LATENT)).last
        found.append(torch.cat([rollout.latents, replayed]).float().cpu())
    assert torch.cosine_similarity(*found).min() > 0.98
    others = rollout.latents.split(structure.counts(structure.where(Role.LATENT)))
    decoder = LatentDecoder(loaded, view, 4, swapped=others)
    assert len(decoder.generate(decoder.roll_out(inputs, structure))) == 3


@pytest.mark.real_gpu
@pytest.mark.parametrize(
    "changes",
    [
        ("train.parts=[vision_tower, projector, language_model]",),
        ("train.lora.r=4", "compute.activation_checkpointing=true", "monet.teacher=online"),
    ],
    ids=["everything", "lora"],
)
def test_a_whole_run_in_bfloat16_follows_float32(tmp_path, model, changes):
    """With one pack a row, the text row's pack has no latent, image or aligned position."""
    settings = monet_settings(tmp_path, model, [*monet_rows(), row(("Say a colour.",), "red")])
    settings["data"]["eval"] = settings["data"]["train"]
    changes += ("monet.allow_no_observation=true", "monet.stage3.image_mask.max=0.5")
    changes += ("train.global_batch=4", "train.epochs=3", "train.learning_rate=3e-4")
    expected = carry_out(settings, *changes)
    found = carry_out(settings, *changes, BF16, "compute.pack_tokens=1")
    for stage in STAGES:
        assert found.curve("loss", stage) == pytest.approx(expected.curve("loss", stage), 0.05)
        norms = [outcome.curve("grad_norm", stage)[0] for outcome in (found, expected)]
        assert norms[0] == pytest.approx(norms[1], rel=0.2)
        assert found.curve("loss", stage)[-1] < found.curve("loss", stage)[0]
    assert "correct_swapped" in found.recipe.step("evaluate").results().metrics


def test_every_step_runs_through_to_vlpo(tmp_path, vlm):
    settings = monet_settings(tmp_path, vlm("own:qwen3_vl"))
    settings["data"]["eval"] = settings["data"]["train"]
    (tmp_path / "own.py").write_text("def size(answer, row):\n    return sum(answer.encode())\n")
    vlpo = {"reward": f"{tmp_path}/own.py:size", "max_accuracy": None, "group": 2, "prompts": 3}
    settings["monet"] |= {
        "max_new_tokens": 6,
        "vlpo": vlpo | {"max_new_tokens": 6, "global_batch": 3},
    }
    outcome = carry_out(settings, BF16, "train.lora.r=4", "train.global_batch=3")
    assert outcome.trained == [*STAGES, "vlpo"]
    assert all(outcome.curve("grad_norm", step)[0] > 0 for step in outcome.trained)
    assert "correct_swapped" in outcome.recipe.step("evaluate").results().metrics

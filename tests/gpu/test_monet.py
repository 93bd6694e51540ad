"""Monet on a GPU in bfloat16, through vlmcore alone."""

import pytest
import torch

from tests.support import vision
from tests.support.monet import STAGES, monet_rows, monet_settings, row
from tests.support.runs import carry_out, prepared
from vlmcore.kernels.latent_visibility import Role
from vlmcore.recipes.monet.generation import LatentDecoder
from vlmcore.recipes.monet.rollout import Rollout

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("gpu")]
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
    for dtype, device in (("float32", "cpu"), ("bfloat16", "cuda")):
        loaded = recipe.family.load(recipe.base, dtype).to(device)
        inputs = loaded.embed(pack)
        rollout = Rollout(loaded, inputs, structure)
        replayed = rollout.replay(rollout.latents, (), structure.where(Role.LATENT)).last
        found.append(torch.cat([rollout.latents, replayed]).float().cpu())
    assert torch.cosine_similarity(*found).min() > 0.98
    others = rollout.latents.split(structure.counts(structure.where(Role.LATENT)))
    decoder = LatentDecoder(loaded, view, 4, swapped=others)
    assert len(decoder.generate(decoder.roll_out(inputs, structure))) == 3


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

"""The table of a frozen tower's features saves time, and changes nothing else."""

import shutil
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.modules.module import register_module_forward_pre_hook

from tests.support import ranks
from tests.support.chair import chair_settings, preference_rows
from tests.support.models import edit_weights
from tests.support.monet import monet_settings
from tests.support.runs import (
    assert_same_training,
    carry_out,
    curve,
    final_weights,
    prepared,
    starting_weights,
    trainer,
)
from tests.support.shared import shared
from tests.support.vision import chat_rows, picture, sft_settings
from vlmcore import hardware
from vlmcore.models.feature_costs import features_pay
from vlmcore.models.features import Features
from vlmcore.models.source import Source
from vlmcore.steps.opening import recipe_of
from vlmcore.steps.planning import disk_needed, free_bytes
from vlmcore.store.tables import TENSORS

ON, OFF = "precompute.image_features=true", "precompute.image_features=false"
on_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU encodes images in batches")


@pytest.fixture
def model(vlm):
    return vlm("own:qwen3_vl")


@contextmanager
def tower_calls():
    calls = []

    def count(module, _):
        if type(module).__name__ == "Qwen3VLVisionModel":
            calls.append(1)

    with register_module_forward_pre_hook(count):
        yield calls


def assert_alike(found, expected, step="train"):
    assert curve(found, "loss", step) == pytest.approx(curve(expected, "loss", step), rel=1e-4)
    start = starting_weights(expected, step)
    assert_same_training(final_weights(found, step), final_weights(expected, step), start, 0.01)


@on_cpu
@pytest.mark.parametrize("recipe", ["sft", "chair_dpo", "monet", "monet online"])
def test_a_run_encodes_each_image_once_and_trains_the_same(tmp_path, model, recipe):
    def run(name, *changes):
        if recipe == "chair_dpo":
            return carry_out(chair_settings(tmp_path / name, model, preference_rows(4)), *changes)
        if recipe == "sft":
            return carry_out(sft_settings(tmp_path / name, model), "train.epochs=2", *changes)
        online = ("monet.teacher=online", ON) if "online" in recipe else ()
        return carry_out(monet_settings(tmp_path / name, model), *online, *changes)

    with tower_calls() as calls:
        found = run("auto")
    assert len(calls) == 3
    assert_alike(found.recipe, run("off", OFF).recipe, found.trained[-1])


@on_cpu
@pytest.mark.parametrize(
    ("change", "encoded"),
    [("rate", 0), ("damage", 3), ("image", 1), ("tower", 3), ("size", 3), ("dtype", 3)],
)
def test_nothing_stale_is_used(tmp_path, model, change, encoded):
    own = shutil.copytree(model, tmp_path / "model")
    settings, changes = sft_settings(tmp_path / "rows", own), ["train.learning_rate=2e-3"]
    table = carry_out(settings, ON, "train.global_batch=4").recipe.features.table
    if change == "damage":
        [path] = table.entry.folder.rglob(TENSORS)
        path.write_bytes(bytes(path.stat().st_size))
    elif change == "image":
        picture(130, 130, seed=9).save(tmp_path / "rows" / "0.png")
    elif change == "tower":
        edit_weights(own, lambda w: next(w[n] for n in w if "patch_embed.proj.w" in n).neg_())
    changes += {"size": ["model.max_pixels=4096"], "dtype": ["model.dtype=bfloat16"]}.get(
        change, []
    )
    with tower_calls() as calls:
        found = carry_out(settings, ON, *changes)
    assert len(calls) == encoded
    expected = carry_out(settings, OFF, *changes, f"store.path={tmp_path / 'other'}")
    rounding = 1e-2 if change == "dtype" else 1e-5
    assert found.curve("grad_norm") == pytest.approx(expected.curve("grad_norm"), rel=rounding)


@pytest.mark.parametrize(
    ("settings", "changes"),
    [
        (sft_settings, [ON, "train.parts=[projector, language_model]"]),
        (sft_settings, [ON, "train.parts=[vision_tower]"]),
        (monet_settings, [ON, "monet.stage2.parts=[projector, language_model]"]),
        (monet_settings, [ON, "monet.stage1.model={other}"]),
        (monet_settings, [OFF]),
    ],
)
def test_there_is_no_table_unless_every_model_has_the_same_tower(
    tmp_path, model, settings, changes
):
    other = shutil.copytree(model, tmp_path / "other")
    weights = load_file(other / "model.safetensors")
    save_file({name: 2 * x for name, x in weights.items()}, other / "model.safetensors")
    changes = [change.format(other=other) for change in changes]
    assert prepared(settings(tmp_path, model), *changes).features is None


@on_cpu
def test_auto_keeps_no_table_for_images_that_are_read_once(tmp_path, model):
    settings = sft_settings(tmp_path, model, chat_rows()[:3])
    assert prepared(settings).features is None
    assert prepared(settings, "train.epochs=2").features is not None


@pytest.mark.parametrize(
    ("model", "reads", "flops", "pays"),
    [
        ("Qwen2.5-VL-3B-Instruct", 2, 490e12, True),  # an H100
        ("Qwen2.5-VL-3B-Instruct", 2, 8 * 490e12, False),  # eight would wait for the one disk
        ("Qwen3-VL-4B-Instruct", 3, 490e12, False),  # its deepstack makes four times the bytes
        ("Qwen3-VL-4B-Instruct", 3, 81e12, True),  # an L4
        ("llava-1.5-7b-hf", 2, 20e9, True),  # a CPU
        ("llava-1.5-7b-hf", 1.2, 20e9, False),
    ],
)
def test_auto_weighs_the_towers_operations_against_the_disks_bytes(model, reads, flops, pays):
    source = Source(folder=shared(f"data/model-configs/{model}"))
    assert features_pay(source, "bfloat16", reads, flops) == pays


def test_all_of_a_runs_processes_go_by_the_devices_that_it_began_with(tmp_path, model, monkeypatch):
    settings = sft_settings(tmp_path, model)
    slow = carry_out(settings, "train.epochs=2", until="prepare")
    monkeypatch.setattr(hardware, "_CPU_FLOPS", 1e18)
    assert prepared(settings, "train.epochs=2").features is None
    assert recipe_of(slow.record, slow.recipe.store).features is not None


def test_the_table_leaves_the_disk_to_the_rest_of_the_run(tmp_path, model, caplog):
    recipe = prepared(sft_settings(tmp_path, model), ON, "train.epochs=2")
    assert disk_needed(recipe) > 12 * recipe.step("train").footprint().trained
    needed = free_bytes(recipe.store) + 2**33
    recipe.features = Features(recipe.store, recipe.source, recipe.dtype, lambda: needed)
    trainer(recipe).train()
    assert len(curve(recipe, "loss")) == 4 and not recipe.features.table.entry.folder.exists()
    assert caplog.text.count("image features are no longer stored") == 1


@on_cpu
def test_a_resume_is_bit_identical_whatever_the_table_holds(tmp_path, model):
    changes = (ON, "train.epochs=3", "train.save_every=1")
    whole = carry_out(sft_settings(tmp_path / "whole", model), *changes)
    settings = sft_settings(tmp_path / "broken", model)
    recipe = prepared(settings, *changes)
    trainer(recipe).train(until=3)
    shutil.rmtree(recipe.features.table.entry.folder)
    found = carry_out(settings, *changes, "compute.loader_workers=2")
    torch.testing.assert_close(found.weights(), whole.weights(), atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize("strategy", ["zero3", "fsdp"])
def test_sharded_ranks_agree_though_one_has_more_to_encode(tmp_path, model, two_ranks, strategy):
    changes = ("train.epochs=2", "train.global_batch=2")
    expected = carry_out(sft_settings(tmp_path / "one", model), OFF, *changes)
    settings, changes = sft_settings(tmp_path / "two", model), (ON, *changes)
    two_ranks.run(ranks.train, settings, *changes, f"compute.strategy={strategy}")
    recipe = prepared(settings, *changes)
    assert recipe.features.table.size > 0
    assert_alike(recipe, expected.recipe)

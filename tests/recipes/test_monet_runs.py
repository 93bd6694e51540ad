"""Whole runs through the library: reuse, planning, LoRA, finished stages and two ranks."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForImageTextToText, AutoTokenizer

from tests.support import ranks
from tests.support.monet import STAGES, monet_rows, monet_settings, row
from tests.support.runs import (
    assert_same_training,
    carry_out,
    curve,
    final_weights,
    prepared,
    starting_weights,
    trainer,
)
from vlmcore.errors import InputError
from vlmcore.hardware import Hardware
from vlmcore.models.export.folder import export
from vlmcore.recipes.monet.marks import TOKENS
from vlmcore.steps.finding import settings_to_generate
from vlmcore.steps.planning import free_bytes, plan_steps, require_disk
from vlmcore.store.files import size_of

HARDWARE = Hardware(1, 2**36)
LORA = ("train.lora.r=2",)


@pytest.fixture
def settings(tmp_path, vlm):
    return monet_settings(tmp_path, vlm("own:qwen3_vl"))


@pytest.fixture(scope="module")
def finished(tmp_path_factory, vlm):
    settings = monet_settings(tmp_path_factory.mktemp("finished"), vlm("own:qwen3_vl"))
    return settings, carry_out(settings)


def work(outcome):
    return {*outcome.trained, *(step for step, rows in outcome.computed.items() if rows)}


LATER = ["stage1", "teacher_reps", "stage2", "teacher_latents", "stage3"]


@pytest.mark.parametrize(
    ("change", "first_redone"),
    [
        ("monet.stage3.learning_rate=2e-3", "stage3"),
        ("monet.stage3.image_mask.schedule=linear", "stage3"),
        ("monet.image_tokens.stage3=[20, 20]", "stage3"),
        ("monet.image_tokens.teacher_latents=[20, 20]", "teacher_latents"),
        ("monet.hide_question_images=true", "stage2"),
        ("monet.latent_size=2", "stage2"),
        ("monet.layers=last", "teacher_reps"),
        ("monet.stage1.emphasis=3", "stage1"),
    ],
)
def test_a_change_redoes_its_own_step_and_those_after_it(finished, change, first_redone):
    settings, first = finished
    again = carry_out(settings, change)
    assert work(again) == set(LATER[LATER.index(first_redone) :])
    assert again.curve("grad_norm", "stage3") != first.curve("grad_norm", "stage3")


def test_an_online_teacher_stores_nothing_and_trains_the_same_models(finished, settings):
    assert not work(carry_out(finished[0], "monet.teacher=online"))
    online = carry_out(settings, "monet.teacher=online")
    assert work(online) == set(STAGES) and not list(online.recipe.store.root.glob("tables/*"))
    for stage in STAGES:
        assert online.curve("loss", stage) == pytest.approx(finished[1].curve("loss", stage), 1e-3)


def test_stage_3_starts_from_stage_1(finished):
    recipe = finished[1].recipe
    assert recipe.step("stage3").job().source == recipe.step("stage1").job().trained()
    assert recipe.step("teacher_latents").tables()["teacher_latents"].source == (
        recipe.step("stage2").job().trained()
    )


def test_plan_sizes_every_step_before_any_model_exists(finished, settings):
    planned = {step["name"]: step for step in plan_steps(prepared(settings), HARDWARE)}
    for step in ("teacher_reps", "teacher_latents"):
        stored = size_of(finished[1].recipe.step(step).tables()[step].table.entry.folder / "shards")
        assert planned[step]["disk_bytes"] == pytest.approx(stored, rel=0.4)
        assert planned[step]["why"] == "stage1 has not finished"
    assert [planned[stage]["steps"] for stage in STAGES] == [2, 2, 2]
    online = plan_steps(prepared(settings, "monet.teacher=online"), HARDWARE)
    assert (
        online[2]["disk_bytes"] == 0
        and online[3]["memory_bytes"] > planned["stage2"]["memory_bytes"]
    )


def test_a_teacher_that_cannot_fit_the_disk_is_refused_before_stage_1(settings):
    recipe = prepared(settings, "monet.latent_size=64")
    recipe.config.monet.latent_size = free_bytes(recipe.store) // 1000  # 4 blocks of 512 bytes each
    with pytest.raises(InputError, match="GiB of disk, teacher_latents most of all"):
        require_disk(plan_steps(recipe, HARDWARE), recipe.store)


def test_finished_models_stand_for_their_stages(finished, settings):
    first = finished[1]
    given = [f"monet.{s}.model={first.recipe.step(s).job().model_folder}" for s in STAGES]
    last_alone = carry_out(settings, *given[:2])
    assert work(last_alone) == {"teacher_latents", "stage3"}
    torch.testing.assert_close(last_alone.weights("stage3"), first.weights("stage3"))
    held_out = f"data.eval={settings['data']['train']}"
    assert work(carry_out(settings, given[2], held_out)) == {"evaluate"}


def test_a_finished_model_of_another_kind_is_refused(settings, vlm, tmp_path):
    with pytest.raises(InputError, match=r"monet.stage1.model: it is a qwen2_5_vl, not a qwen3_vl"):
        prepared(settings, f"monet.stage1.model={vlm('own:qwen2_5_vl')}")
    other = shutil.copytree(vlm("own:qwen3_vl"), tmp_path / "other")
    tokenizer = AutoTokenizer.from_pretrained(other)
    tokenizer.add_tokens(["<one more>"])
    tokenizer.save_pretrained(other)
    with pytest.raises(InputError, match=r"monet.stage2.model: its tokenizer differs"):
        prepared(settings, f"monet.stage2.model={other}")
    with pytest.raises(InputError, match=r"monet.layers: this model has layers 0 to 3, not 4"):
        prepared(settings, "monet.layers=[1, 4]")


@pytest.mark.parametrize("tied", [False, True])
def test_under_lora_the_five_rows_train_and_peft_loads_them(tmp_path, vlm, tied):
    folder = shutil.copytree(vlm("own:qwen3_vl"), tmp_path / "model")
    if tied:
        network = AutoModelForImageTextToText.from_pretrained(folder)
        network.config.tie_word_embeddings = True
        network.lm_head.weight = network.get_input_embeddings().weight
        network.save_pretrained(folder)
    recipe = carry_out(monet_settings(tmp_path, folder), *LORA).recipe
    ids = recipe.processing.tokenizer.convert_tokens_to_ids(list(TOKENS))
    start = recipe.family.read_with_overlays(recipe.base, "float32")
    assert ids == list(range(ids[0], len(start.lm_head.weight)))
    export(recipe.step("stage3").job().trained(), tmp_path / "out")
    merged = AutoModelForImageTextToText.from_pretrained(tmp_path / "out")
    assert AutoTokenizer.from_pretrained(tmp_path / "out").encode("".join(TOKENS)) == ids
    assert (
        settings_to_generate(recipe.base.model_copy(update={"folder": tmp_path / "out"}), None)[
            "recipe"
        ]
        == "monet"
    )
    for table in ("get_input_embeddings", "get_output_embeddings"):
        moved = (getattr(merged, table)().weight != getattr(start, table)().weight).any(1)
        assert set(ids[1:]) <= set(moved.nonzero()[:, 0].tolist()) <= set(ids)

    start = PeftModel.from_pretrained(start, recipe.step("stage3").job().model_folder)
    tokens = torch.tensor([[5, *ids, 7]])
    torch.testing.assert_close(start(tokens).logits, merged(tokens).logits, atol=1e-4, rtol=1e-4)


def test_a_table_with_room_does_not_grow(tmp_path, vlm):
    recipe = prepared(monet_settings(tmp_path, vlm("qwen2_5_vl")))
    size = json.loads((vlm("qwen2_5_vl") / "config.json").read_text())["text_config"]["vocab_size"]
    table = recipe.family.read_with_overlays(recipe.base, "float32").get_input_embeddings().weight
    assert [token.id for token in recipe.base.added_tokens] == list(range(151665, 151670))
    assert len(table) == size and len(table[151665:151670].unique(dim=0)) == 5


def test_a_grown_idefics3_loads_with_transformers_alone(tmp_path, vlm):
    settings = monet_settings(tmp_path, vlm("idefics3"))
    recipe = carry_out(settings, "train.max_steps=1", until="stage1").recipe
    folder = recipe.step("stage1").job().model_folder
    network = AutoModelForImageTextToText.from_pretrained(folder)
    assert len(network.lm_head.weight) == len(AutoTokenizer.from_pretrained(folder)) == 49285


def test_a_stage_resumes_bit_for_bit(tmp_path, vlm):
    changes = (*LORA, "train.lora.dropout=0.1", "train.save_every=1", "monet.teacher=online")
    changes += ("monet.stage3.image_mask.max=0.9",)
    whole = carry_out(monet_settings(tmp_path / "whole", vlm("own:qwen3_vl")), *changes)
    settings = monet_settings(tmp_path / "broken", vlm("own:qwen3_vl"))
    trainer(carry_out(settings, *changes, until="teacher_latents").recipe, "stage3").train(1)
    resumed = carry_out(settings, *changes)
    torch.testing.assert_close(resumed.weights("stage3"), whole.weights("stage3"), atol=0, rtol=0)


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "llava", "llava_next"])
def test_the_other_families_go_through_every_step(tmp_path, vlm, family):
    settings = monet_settings(tmp_path, vlm(family))
    settings["data"]["eval"] = settings["data"]["train"]
    settings["monet"] |= {"stage1": {"model": str(vlm(family))}}
    outcome = carry_out(settings, *LORA, "train.global_batch=3", "monet.max_new_tokens=2")
    assert all(0 < outcome.curve("alignment", stage)[0] < 2 for stage in STAGES[1:])
    assert "correct_swapped" in outcome.recipe.step("evaluate").results().metrics


# Steps of 3 and 1 rows: ranks with unlike numbers of blocks, with none, and with no row at all.
CASES = {
    "everything": (
        "train.parts=[vision_tower, projector, language_model]",
        "compute.pack_tokens=130",
    ),
    "lora": (*LORA, "compute.activation_checkpointing=true", "monet.teacher=online"),
}
COMMON = ("train.global_batch=3", "monet.allow_no_observation=true", "train.eval_every=2")
COMMON += ("monet.stage3.image_mask.max=0.9",)


def with_a_text_row(folder, model):
    settings = monet_settings(folder, model, [*monet_rows(), row(("Say a colour.",), "red")])
    settings["data"]["eval"] = settings["data"]["train"]
    return settings


@pytest.fixture(scope="module", params=CASES)
def alone(request, tmp_path_factory, vlm):
    settings = with_a_text_row(tmp_path_factory.mktemp("alone"), vlm("own:qwen3_vl"))
    changes = (*COMMON, *CASES[request.param])
    one_pack = ("compute.pack_tokens=auto", "compute.activation_checkpointing=false")
    return changes, carry_out(settings, *changes, *one_pack, until="stage3")


@pytest.mark.slow
@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize("strategy", ["ddp", "zero2", "zero3", "fsdp"])
def test_two_ranks_equal_one_process(tmp_path, vlm, two_ranks, alone, strategy):
    changes, expected = alone
    settings = with_a_text_row(tmp_path, vlm("own:qwen3_vl"))
    for stage, table in (("stage2", "teacher_reps"), ("stage3", "teacher_latents")):
        earlier = STAGES[: STAGES.index(stage)]
        given = [f"monet.{s}.model={expected.recipe.step(s).job().model_folder}" for s in earlier]
        recipe = carry_out(settings, *changes, *given, until=table).recipe
        facts = two_ranks.run(
            ranks.train, settings, *changes, *given, f"compute.strategy={strategy}", step=stage
        )[0]
        assert facts["ranks"] == 2
        assert (facts["weights_held"] < 0.6 * facts["weights"]) == (strategy in ("zero3", "fsdp"))
        for name in ("ce", "alignment", "grad_norm"):
            assert curve(recipe, name, stage) == pytest.approx(expected.curve(name, stage), 2e-3)
        held_out = [
            r.step(stage).job().curves.read()[-1]["eval"] for r in (recipe, expected.recipe)
        ]
        assert held_out[0] == pytest.approx(held_out[1], abs=2e-3)
        start = starting_weights(recipe, stage)
        assert_same_training(final_weights(recipe, stage), expected.weights(stage), start, 0.01)


@pytest.mark.slow
@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize("strategy", ["zero3", "fsdp"])
def test_sharded_token_rows_train_in_bfloat16(settings, two_ranks, strategy):
    changes = (*LORA, "model.dtype=bfloat16", f"monet.stage1.model={settings['model']['path']}")
    recipe = carry_out(settings, *changes, until="teacher_reps").recipe
    two_ranks.run(ranks.train, settings, *changes, f"compute.strategy={strategy}", step="stage2")
    assert curve(recipe, "skipped_steps", "stage2") == [0, 0]
    start, end = starting_weights(recipe, "stage2"), final_weights(recipe, "stage2")
    assert [not end[name].equal(start[name]) for name in end if "token_rows" in name] == [True] * 2


def test_each_stage_drives_its_alignment_down(tmp_path, vlm):
    changes = "train.global_batch=3", "train.epochs=25", "train.learning_rate=3e-3"
    outcome = carry_out(monet_settings(tmp_path, vlm("own:qwen3_vl")), *changes)
    for stage in ("stage2", "stage3"):
        curve = outcome.curve("alignment", stage)
        assert curve[-1] < 0.6 * curve[0], (stage, curve)

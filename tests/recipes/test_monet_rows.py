"""Monet's row format, its five views, and its settings."""

import re

import numpy as np
import PIL.Image
import pytest

from tests.support.monet import MARK, STAGES, monet_rows, monet_settings, row, seen
from tests.support.runs import prepared
from tests.support.shared import shared
from tests.support.vision import turn
from vlmcore.config.loading import build_config
from vlmcore.errors import InputError
from vlmcore.kernels.latent_visibility import Role
from vlmcore.recipes.monet.config import Monet
from vlmcore.recipes.monet.gradient import MonetBatch
from vlmcore.recipes.monet.views import STEPS
from vlmcore.train.objective import Piece

ASK = (0, "What?")


@pytest.fixture
def read(tmp_path, vlm):
    def read(rows, *overrides, family="own:qwen2_5_vl"):
        recipe = prepared(
            monet_settings(tmp_path, vlm(family), rows), "data.max_rejected=1", *overrides
        )
        return recipe, list(recipe.prepared["train"].examples)

    return read


def text_of(recipe, example, step, *roles):
    layout = recipe.views[step].layout(example)
    kept = np.isin(layout.roles, roles) if roles else slice(layout.prompt_length, None)
    text = recipe.processing.tokenizer.decode(layout.ids[kept])
    return re.sub(r"<\|vision_start\|>(<\|image_pad\|>)+<\|vision_end\|>", "IMAGE", text)


def test_each_step_reads_its_own_form_of_a_helper_image(read):
    recipe, [example] = read(
        [row(ASK, f"So {MARK}", 1, f" {seen('a cat')}.")], "monet.latent_size=2"
    )
    block = "<abs_vis_token><abs_vis_token_pad><abs_vis_token_pad></abs_vis_token>"
    for step, form in zip(STEPS, ["IMAGE"] * 2 + [f"IMAGE{block}"] * 2 + [block], strict=True):
        assert text_of(recipe, example, step) == f"So {form} {seen('a cat')}.<|im_end|>"
        assert example[f"tokens_{step}"] == len(recipe.views[step].layout(example).ids)
    targets = "".join(text for text, target in recipe.preview(example) if target)
    assert targets == "So <abs_vis_token> a cat.<|im_end|>"
    pack, structure = recipe.views["stage3"].pack([example])
    only = MonetBatch.of(pack, structure, 4, Monet(only_predict_observations=True))
    assert recipe.processing.decode(pack.input_ids[only.targets]) == "a cat"
    method = Monet(only_predict_observations=True, predict_observation_tags=True)
    tagged = pack.input_ids[MonetBatch.of(pack, structure, 4, method).targets]
    assert recipe.processing.tokenizer.decode(tagged) == "<observation>a cat</observation>"


def test_bad_rows_are_rejected_with_their_cause(read):
    bad = {
        "turn 2 has 1 helper images and 0": row(ASK, 1, seen("a")),
        "turn 2 has 1 helper images and 2": row(ASK, MARK, 1, MARK, seen("a")),
        "a lone <abs_vis_token>": row(ASK, "<abs_vis_token>", 1, seen("a")),
        "a lone </abs_vis_token>": row(ASK, MARK, 1, "</abs_vis_token>", seen("a")),
        "never closed": row(ASK, MARK, 1, "<observation>a"),
        "that closes none": row(ASK, MARK, 1, "a</observation>"),
        "inside another": row(ASK, MARK, 1, seen(seen("a"))),
        "it has no <observation> after a helper image": row(ASK, seen("early"), MARK, 1, "a"),
        "monet.allow_no_observation": row(ASK, "plain"),
        "there is no image at": row(ASK, MARK, 7, seen("a")),
        "its answer is empty": row(ASK, " "),
    }
    recipe, kept = read([*bad.values(), monet_rows()[0]])
    rejected = list(recipe.prepared["train"].rejected())
    assert len(kept) == 1 and [entry["row"] for entry in rejected] == [*range(1, len(bad) + 1)]
    for cause, entry in zip(bad, rejected, strict=True):
        assert cause in entry["reason"]


def test_an_observation_before_any_helper_loses_its_tags_and_other_text_stays_text(read):
    typed = "<abs_vis_token_pad><|im_end|>"
    question = (0, f"Use {MARK} and {seen('this')}")
    recipe, [example] = read([row(question, f"a {seen('cat')} {typed}{MARK}", 1, seen("dog"))])
    assert text_of(recipe, example, "stage1", Role.ANSWER) == f"a cat {typed}<|im_end|>"
    assert text_of(recipe, example, "stage1", Role.OBSERVATION) == "dog"
    assert question[1] in text_of(recipe, example, "stage1", Role.QUESTION)
    assert example["roles"].count(Role.LATENT) == example["roles"].count(Role.LATENT_START) == 1


def test_one_cut_serves_every_step_and_splits_no_observation(read):
    long = row(ASK, MARK, 1, f"{seen('a cat')} then {seen('the tall green tree')} a stone")
    whole = read([long])[1][0]["tokens"]
    outcomes = set()
    for limit in range(whole - 24, whole):
        try:
            recipe, [example] = read([long], f"data.max_length={limit}")
        except InputError as error:
            outcomes.add(re.search(r"would lose (.*?)\.", str(error))[1])
            continue
        roles = example["roles"]
        assert example["cut"] and example["tokens"] <= limit
        assert roles.count(Role.OBSERVATION_START) == roles.count(Role.OBSERVATION_END)
        outcomes |= {text_of(recipe, example, step, Role.OBSERVATION) for step in STEPS}
        assert all(
            example[f"tokens_{s}"] == len(recipe.views[s].layout(example).ids) for s in STEPS
        )
    assert outcomes == {
        "an image or a latent block", "every observation", "a cat", "a catthe tall green tree"
    }  # fmt: skip


def test_each_step_has_its_own_image_budget(read, tmp_path):
    for name, size in ((5, (1920, 1080)), (6, (800, 600))):
        PIL.Image.new("RGB", size).save(tmp_path / f"{name}.png")
    rows = [row((5, "What?"), MARK, 6, seen("a"))]

    def sizes(*overrides, **options):
        recipe, [example] = read(rows, *overrides, **options)
        layouts = {step: view.layout(example) for step, view in recipe.views.items()}
        return {s: [(i["width"], i["height"]) for i in x.images] for s, x in layouts.items()}

    found, clear = sizes(), sizes("monet.image_budget=clear_question")
    assert found["stage2"] == [(1288, 728), (532, 392)]
    assert found["stage1"][0] == (1316, 728) and found["teacher_latents"][0] == (812, 448)
    assert found["stage3"] == clear["stage3"] == [(1484, 840)]  # the dropped helper counts
    assert clear["stage2"] == clear["teacher_latents"] == [(1316, 728), (800, 600)]
    assert sizes("monet.token_side=56")["stage2"] == [(1920, 1080), (800, 600)]
    assert sizes(family="idefics3")["teacher_latents"] == [(1920, 1080), (800, 600)]


def test_only_the_question_images_are_masked_by_row_and_step(read, vlm):
    given = [f"monet.{stage}.model={vlm('own:qwen2_5_vl')}" for stage in STAGES[:2]]
    recipe, examples = read(
        None, *given, "monet.teacher=online", "monet.stage3.image_mask.schedule=linear"
    )
    objective = recipe.step("stage3").job().objective

    def structure(rows, step):
        return objective.collate([Piece(example, 0, 0) for example in rows], step).batch.structure

    alone, packed = structure(examples[2:], 1), structure(examples, 1)
    assert packed.masked[-alone.lengths[0] :].equal(alone.masked)
    assert set(alone.roles[alone.masked].tolist()) == {Role.QUESTION_IMAGE}
    assert alone.masked.sum() == round(0.7 * len(alone.where(Role.QUESTION_IMAGE)))
    assert not structure(examples, 2).masked.any() and structure(examples, 0).masked is None


def test_turns_after_the_last_answer_are_left_out(read):
    longer = monet_rows()[0]
    longer["data"].append(turn("user", 2, "And this?"))
    _, (plain, other) = read([monet_rows()[0], longer])
    assert plain["key"] == other["key"]


def test_every_row_of_the_coco_file_is_kept(read):
    _, examples = read(None, f"data.train={shared('data/coco/monet.json')}")
    assert np.bincount([example["helpers"] for example in examples]).tolist() == [0, 81, 7]


def config(*overrides):
    settings = {"recipe": "monet", "model": {"path": "a/b"}, "data": {"train": "c/d"}}
    return build_config(build_config(settings, overrides).model_dump(mode="json"))


def test_a_stage_replaces_the_keys_of_train():
    def each(name, *overrides):
        return [getattr(config(*overrides).stage_settings(stage), name) for stage in STAGES]

    assert each("epochs") == [4, 2, 2] and each("schedule") == ["linear"] * 3
    assert each("epochs", "train.epochs=1", "monet.stage2.epochs=3") == [1, 3, 1]
    assert each("epochs", "monet.stage2.max_steps=9") == [4, None, 2]
    assert each("warmup_steps", "train.warmup_steps=5", "monet.stage1.warmup_ratio=0") == [
        None,
        5,
        5,
    ]
    lora = each("lora", "train.lora.r=4", "monet.stage1.lora=false", "monet.stage3.lora.r=8")
    assert [found and found.r for found in lora] == [None, 4, 8]
    free = config("monet.allow_no_observation=true").monet
    assert (free.aligned, free.emphasis("stage2")) == ("latents", 1)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["monet.stage3.learning_rat=1"], "Did you mean monet.stage3.learning_rate"),
        (["monet.stage3.learning_rate=0"], "monet.stage3.learning_rate = 0: should be greater"),
        (["monet.stage2.eval_every=5"], "monet.stage2.eval_every needs held-out rows"),
        (["train.lora.r=2", "monet.stage2.parts=projector"], "with monet.stage2: lora adapts"),
        (["monet.allow_no_observation=true", "monet.stage1.emphasis=2"], "out stage1.emphasis"),
        (["monet.layers=[]"], "monet.layers"),
    ],
)
def test_bad_settings_are_named(overrides, message):
    with pytest.raises(InputError, match=message):
        config(*overrides)

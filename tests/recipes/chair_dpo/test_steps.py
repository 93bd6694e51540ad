import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from transformers import AutoImageProcessor, AutoModelForObjectDetection

from tests.support.chair import (
    chair_settings,
    detecting,
    preference_rows,
    question,
    write_detector,
)
from tests.support.runs import carry_out, fill, prepared, trainer, write_rows
from tests.support.vision import picture, turn
from vlmcore.config.loading import load_config
from vlmcore.data.images import load
from vlmcore.errors import DamagedError, InputError
from vlmcore.hardware import Hardware
from vlmcore.steps.opening import step_kinds
from vlmcore.steps.planning import plan_steps

NOTHING = dict.fromkeys(("detect", "sample", "score", "reference"), 0)
QUESTIONS = list(map(question, range(6)))
TIES = "chair_dpo.keep_ties=true"


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    return write_detector(tmp_path_factory.mktemp("detector"))


@pytest.fixture
def settings(tmp_path, vlm):
    return partial(chair_settings, tmp_path, vlm("own:qwen3_vl"))


def samples(recipe):
    job = recipe.step("sample").tables()["sample"]
    return {row["question"]: job.table[row["key"]]["answers"] for row in job.examples}


def test_detections_equal_the_stock_detectors_image_by_image(tmp_path, settings, detector):
    picture(130, 130, seed=9).save(tmp_path / "9.png")  # of a size with 0.png, so they are batched
    rows = [*QUESTIONS, {"messages": [turn("user", 1, 9, "Both?")]}]
    recipe = prepared(settings(rows), *detecting(detector))
    assert fill(recipe, "detect", pack_tokens=4096) == 4
    job = recipe.step("detect").tables()["detect"]
    stock = AutoModelForObjectDetection.from_pretrained(detector)
    processor = AutoImageProcessor.from_pretrained(detector)
    for row in job.examples:
        inputs = processor(load(row["images"][row["image_index"]]), return_tensors="pt")
        scores, labels = stock(**inputs).logits[0].softmax(-1)[:, :-1].max(-1)
        best = {stock.config.id2label[n]: scores[labels == n].max().item() for n in labels.tolist()}
        assert dict(zip(*job.table[row["key"]].values(), strict=True)) == pytest.approx(
            best, abs=1e-5
        )


def test_only_what_a_change_affects_is_computed_again(tmp_path, settings, detector):
    config = settings(QUESTIONS)

    def computed(*changes):
        return carry_out(config, *detecting(detector), TIES, *changes, until="reference").computed

    assert computed() == {"detect": 3, "sample": 6, "score": 6, "reference": 6}
    for change in ("chair_weight=2", "recall_weight=1", "beta=1", "detector_threshold=0.9"):
        assert computed(f"chair_dpo.{change}") == NOTHING
    assert computed("chair_dpo.vocabulary=null") == NOTHING | {"score": 6}
    other = write_detector(tmp_path / "other", seed=1)
    assert computed(f"chair_dpo.detector={other}") == NOTHING | {"detect": 3}
    for change in ("chair_dpo.temperature=1", "chair_dpo.max_new_tokens=5", "seed=1"):
        assert computed(change) == {"detect": 0, "sample": 6, "score": 6, "reference": 6}
    shutil.move(tmp_path / "2.png", tmp_path / "moved.png")
    moved = [r | {"image": r["image"].replace("2.png", "moved.png"), "id": "x"} for r in QUESTIONS]
    write_rows(tmp_path / "train.jsonl", [question(6), *moved[::-1]])
    assert computed() == {"detect": 0, "sample": 1, "score": 1, "reference": 1}
    picture(130, 130, seed=5).save(tmp_path / "1.png")
    assert computed() == {"detect": 1, "sample": 2, "score": 2, "reference": 2}


def test_a_sample_depends_on_its_row_alone_and_more_serve_fewer(tmp_path, vlm, settings):
    four = carry_out(settings(QUESTIONS), "chair_dpo.answers=4", until="sample").recipe
    fewer = carry_out(settings(QUESTIONS), TIES, until="score")
    assert fewer.computed["sample"] == 0
    trained_on = {
        row["question"]: row["answers"] for row in fewer.recipe.step("train").job().examples
    }
    assert trained_on == {asked: answers[:2] for asked, answers in samples(four).items()}
    apart = chair_settings(tmp_path / "apart", vlm("own:qwen3_vl"), QUESTIONS[4:5])
    [(asked, answers)] = samples(carry_out(apart, until="sample").recipe).items()
    assert answers == trained_on[asked] and answers[0] != answers[1]


def test_the_models_key_follows_the_maths(tmp_path, settings):
    def key(*changes, rows=None):
        recipe = carry_out(settings(rows), *changes, until="score").recipe
        return recipe.step("train").job().entry.key

    changes = ["beta=1", "tau=1", "xe_weight=1", "chair_weight=2", "recall_weight=1"]
    assert len({key(), *(key(f"chair_dpo.{change}") for change in changes)}) == 1 + len(changes)
    retargeted = [row | {"target": "other"} for row in preference_rows()[::-1]]
    assert key("chair_dpo.temperature=1", rows=retargeted) == key()
    assert key("chair_dpo.xe_weight=1", rows=retargeted) != key("chair_dpo.xe_weight=1")
    assert key(rows=[row | {"id": 1} for row in preference_rows()]) != key()


def test_given_answers_and_objects_skip_their_steps_and_ties_are_left_out(settings):
    tie = question(9, answers=["the cat", "cat"])
    outcome = carry_out(settings([*preference_rows(3), tie]), until="reference")
    assert (outcome.computed["detect"], outcome.computed["sample"]) == (0, 0)
    assert outcome.computed["reference"] == len(outcome.recipe.step("train").job().examples) == 3
    metrics = outcome.recipe.step("score").results().metrics
    assert (metrics["tie_share"], metrics["chair_i_chosen"]) == (0.25, 0)
    assert metrics["chair_i_rejected"] == pytest.approx((1 + 1 + 0.5) / 3)
    with pytest.raises(InputError, match="the answers tie in all 1 rows"):
        carry_out(settings([tie]))
    assert carry_out(settings([tie]), TIES).trained == ["train"]


def test_training_needs_the_stored_reference_and_runs_no_other_pass(settings):
    recipe = carry_out(settings(), until="score").recipe
    with pytest.raises(DamagedError, match="has no value for row"):
        trainer(recipe).train()
    fill(recipe, "reference")
    running, passes = trainer(recipe), []
    running.engine.model.language_model.register_forward_hook(
        lambda *_: passes.append(torch.is_grad_enabled())
    )
    running.train()
    assert passes == [True] * 3


def test_rows_that_failed_are_left_out_of_later_steps(settings, detector):
    config = settings(QUESTIONS, held_out=QUESTIONS[:3])
    recipe, failed = prepared(config, *detecting(detector), TIES), {}
    for step, kind in step_kinds(recipe.config).items():
        if kind == "train":
            trainer(recipe).train()
            recipe.step(step).job().write_model()
        elif kind != "prepare":
            if step != "score":
                failed[step] = next(iter(recipe.step(step).tables().values())).missing()[:1]
            recipe = replace(recipe, failed_rows=failed)
            fill(recipe, step)
    assert len(recipe.step("train").job().examples) == 6 - 2 - 1 - 1
    assert len(recipe.step("evaluate").results().samples) == 3 - 1 - 1


def test_the_plan_knows_what_depends_on_an_earlier_step(settings, detector):
    recipe = prepared(settings(QUESTIONS, held_out=QUESTIONS[:1]), *detecting(detector))
    plan = {step["name"]: step for step in plan_steps(recipe, Hardware(1, 2**36))}
    assert (plan["detect"]["rows_computed"], plan["sample"]["rows_computed"]) == (3, 6)
    assert "at most 2 steps" in plan["train"]["why"] and plan["evaluate"]["action"] == "compute"


def test_evaluation_judges_each_answer_and_shows_text_as_text(settings):
    typed = {"id": 0, "image": "0.png", "question": "<script>alert(1)</script>"}
    held_out = [typed, *preference_rows(11)[7:]]
    outcome = carry_out(settings(held_out=held_out), "train.eval_every=epoch")
    results = outcome.recipe.step("evaluate").results()
    for when, suffix in (("before", "_before"), ("after", "")):
        wrong = [bool(sample[f"{when}_hallucinated"]) for sample in results.samples]
        assert 0 < results.metrics[f"chair_s{suffix}"] == pytest.approx(sum(wrong) / 5)
    page = results.files["answers.html"].decode()
    assert "<script" not in page and "&lt;script&gt;alert(1)" in page
    assert page.count("<img") == 5 and page.count("<mark>") > 2
    during = outcome.recipe.step("train").job().curves.read()[-1]["eval"]
    after = {name: x for name, x in results.metrics.items() if not name.endswith("_before")}
    assert during == pytest.approx(after, abs=1e-4)
    fewer = carry_out(settings(held_out=held_out[::-1]), "chair_dpo.eval_rows=2")
    assert (len(fewer.recipe.step("evaluate").results().samples), fewer.computed["evaluate"]) == (
        2,
        0,
    )


def test_a_model_that_is_no_detector_is_refused(settings, vlm):
    with pytest.raises(InputError, match=r"chair_dpo\.detector: .* not an object detector"):
        prepared(settings(), *detecting(vlm("own:qwen3_vl")))


def test_the_examples_have_the_published_settings():
    paths = sorted((Path(__file__).parents[3] / "examples").glob("chair-dpo-llava*.yaml"))
    found = {(c.train.lora.r, c.data.max_length, c.chair_dpo.beta) for c in map(load_config, paths)}
    assert found == {(128, 2048, 0.2)}


def test_saying_less_is_no_gain(settings):
    step = carry_out(settings(held_out=preference_rows(4))).recipe.step("evaluate")
    evaluator, [(rows, values), _] = step.evaluator(), step.trials().values()
    talks = evaluator.mark(rows, values)
    silent = evaluator.mark(rows, [value | {"answer": ""} for value in values])
    assert silent.measure.value == 0 < talks.measure.value
    assert "says less" in evaluator.objection(talks, silent)
    assert evaluator.objection(talks, talks) is None

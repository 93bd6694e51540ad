"""`train.keep_best` and `train.patience`, on rows that training first helps, then harms."""

import math

import pytest
import torch

from tests.support import ranks
from tests.support.runs import (
    assert_same_training,
    carry_out,
    final_weights,
    prepared,
    starting_weights,
    trainer,
    write_rows,
)
from tests.support.vision import sft_settings
from vlmcore.config.loading import build_config
from vlmcore.errors import InputError, RunError
from vlmcore.store.files import remove
from vlmcore.store.garbage import collect_garbage

STEPS, PATIENCE = 40, "train.patience=2"
VALIDATES = "the cat"  # of these questions, the one with the highest lot


@pytest.fixture
def settings(tmp_path, vlm):
    def at(name):
        rows = [{"question": word, "answer": f"the red {word}"} for word in ("cat", "dog", "fish")]
        rows.append({"question": VALIDATES, "answer": "the red tall tree"})
        found = sft_settings(tmp_path / name, vlm("own:qwen3_vl"), rows)
        held_out = [{"question": "green", "answer": "the red tall tree"}]
        found["data"]["eval"] = str(write_rows(tmp_path / name / "eval.jsonl", held_out))
        more = write_rows(tmp_path / name / "more.jsonl", [{"question": "a", "answer": "the a"}])
        found["data"]["train"] = [found["data"]["train"], {"path": str(more), "weight": 2}]
        found["train"] |= {"learning_rate": 1e-2, "schedule": "constant", "eval_every": 2}
        found["train"] |= {"epochs": None, "max_steps": STEPS, "save_every": 3}
        return found | {"compute": {"loader_workers": 0}}

    return at


def held_out_losses(recipe):
    entries = recipe.step("train").job().curves.read()
    return {entry["step"]: entry["eval"]["loss"] for entry in entries if "eval" in entry}


@pytest.mark.parametrize("lora", ["train.lora=null", "train.lora.r=4"])
def test_the_model_is_the_best_steps(settings, lora):
    own = settings("one")
    outcome = carry_out(own, "train.keep_best=loss", "train.learning_rate=3e-2", lora)
    losses, step = held_out_losses(outcome.recipe), outcome.record.step
    best = min(losses, key=losses.get)
    assert best < max(losses) == STEPS and step("train").best["step"] == best
    job = outcome.recipe.step("train").job()
    assert job.held_out.column("question").tolist() == [VALIDATES] and len(job.examples) == 4
    assert (step("evaluate").scores["rows"], step("evaluate").scores["warnings"]) == (1, [])
    assert step("evaluate").metrics["loss"] != pytest.approx(losses[best], abs=1e-4)
    changes = "train.keep_best=loss", "train.learning_rate=3e-2", f"train.eval_every={best}"
    stopped = carry_out(own, f"train.max_steps={best}", *changes, lora)
    torch.testing.assert_close(outcome.weights(), stopped.weights(), atol=0, rtol=0)


def test_patience_stops_at_the_same_step_however_often_it_resumes(settings):
    whole = carry_out(settings("whole"), PATIENCE)
    best = whole.record.step("train").best
    assert 2 < best["step"] == best["last_step"] - 4 < STEPS - 4
    broken = prepared(settings("broken"), PATIENCE)
    for until in (best["step"] - 1, best["step"] + 1, best["step"] + 3, None):
        trainer(broken).train(until)
    assert held_out_losses(broken) == held_out_losses(whole.recipe)
    torch.testing.assert_close(final_weights(broken), whole.weights(), atol=0, rtol=0)


def test_a_stopped_runs_model_is_written_again_without_a_step(settings):
    own = settings("one")
    first = carry_out(own, PATIENCE)
    job = first.recipe.step("train").job()
    curves = job.curves.read()
    job.store.close()
    collect_garbage(job.store)
    assert not job.checkpoints.all()[-1].has_optimizer_state
    remove(job.model_folder)
    assert carry_out(own, PATIENCE).computed == {"evaluate": 0} and job.curves.read() == curves


def test_the_held_out_rows_are_no_part_of_a_chosen_models_key(settings):
    own = settings("one")

    def keys(*overrides):
        changes = ("seed=42", f"data.eval={own['data']['train'][0]}", "train.eval_every=4")
        return {prepared(own, *overrides, x).step("train").job().entry.key for x in changes}

    assert (len(keys()), len(keys(PATIENCE))) == (1, 2)


@pytest.mark.slow
@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize("strategy", ["ddp", "zero2", "zero3", "fsdp"])
def test_two_ranks_keep_the_same_step_across_a_resume(settings, two_ranks, strategy):
    alone, own = carry_out(settings("one"), PATIENCE), settings("two")
    for until in (alone.record.step("train").best["step"] + 3, None):
        two_ranks.run(ranks.train, own, PATIENCE, f"compute.strategy={strategy}", until=until)
    recipe = prepared(own, PATIENCE)
    assert held_out_losses(recipe) == pytest.approx(held_out_losses(alone.recipe), rel=1e-2)
    assert_same_training(final_weights(recipe), alone.weights(), starting_weights(recipe), 0.02)


@pytest.mark.parametrize(
    ("change", "message"),
    [(PATIENCE, "needs held-out rows"), ("train.keep_best=auc", "one of loss, token_accuracy")],
)
def test_a_choice_that_cannot_be_made_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        build_config({"recipe": "sft", "model": {"path": "m"}, "data": {"train": "a"}}, [change])


@pytest.mark.parametrize("at_a_rung", [False, True])
def test_a_fault_in_an_evaluation_chooses_nothing(settings, at_a_rung):
    def score(name, faults):
        """Its validation loss, on a device that fails so many passes."""
        recipe = prepared(settings(name), "train.keep_best=loss")
        running, left = trainer(recipe), [math.nan] * faults
        running.train(until=1)
        layers = running.engine.model.named_modules()
        next(layer for name, layer in layers if name.endswith("q_proj")).register_forward_hook(
            lambda layer, _, output: output * left.pop() if left and not layer.training else None
        )
        if at_a_rung:
            running.judge(rung := running.job.rung(1))
        else:
            running.train(until=2)
        assert not left
        return rung.figures()["loss"] if at_a_rung else running.best.value

    assert score("passing", 1) == (sound := score("sound", 0))
    with pytest.raises(RunError, match="not finite after step"):
        score("lasting", 2)
    assert score("lasting", 0) == sound

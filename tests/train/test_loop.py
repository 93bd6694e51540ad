import math
import threading

import pytest
import torch

from tests.support.runs import (
    assert_same_training,
    carry_out,
    curve,
    fill,
    final_weights,
    keeping_moments,
    kto_settings,
    prepared,
    starting_weights,
    trainer,
)
from vlmcore.errors import RunError

LONGER = ("train.epochs=3", "train.save_every=2")


def ready(folder, model, *overrides):
    recipe = prepared(kto_settings(folder, model), *overrides)
    fill(recipe, "bref")
    return recipe


def spoil(running, steps, factor=math.inf):
    """Make these steps' losses non-finite, on the last rank alone."""
    backward = running.engine.backward

    def spoiled(loss):
        bad = running.step + 1 in steps and running.engine.rank == running.engine.ranks - 1
        backward(loss + factor if bad else loss)

    running.engine.backward = spoiled


@pytest.mark.parametrize("more", ["train.lora=null", "train.lora.r=2", "model.dtype=bfloat16"])
def test_a_resume_in_the_second_epoch_is_bit_identical(tmp_path, modernbert, more):
    whole = carry_out(kto_settings(tmp_path / "whole", modernbert), *LONGER, more)
    recipe = ready(tmp_path / "broken", modernbert, *LONGER, more)
    trainer(recipe).train(until=5)
    resumed = trainer(recipe)
    assert resumed.step == 4
    resumed.train()
    torch.testing.assert_close(final_weights(recipe), whole.weights(), atol=0, rtol=0)
    assert curve(recipe, "loss") == whole.curve("loss")


def test_a_kill_while_saving_resumes_from_the_last_whole_checkpoint(tmp_path, llada):
    recipe = ready(tmp_path, llada, *LONGER)
    trainer(recipe).train(until=4)
    checkpoints = recipe.step("train").job().checkpoints
    (checkpoints.folder / ".tmp-half-written").mkdir()
    assert trainer(recipe).step == 4 and not (checkpoints.folder / ".tmp-half-written").exists()
    (checkpoints.at(4).folder / "exp_avg-0000.safetensors").write_bytes(b"")
    assert trainer(recipe).step == 2 and len(curve(recipe, "loss")) == 2
    (checkpoints.at(2).folder / "weights-0000.safetensors").write_bytes(b"")
    assert trainer(recipe).step == 0 and curve(recipe, "loss") == []


@keeping_moments()
def test_the_newest_two_checkpoints_keep_optimizer_state(tmp_path, llada):
    changes = (*LONGER, "train.keep_checkpoints=3", "model.dtype=bfloat16")
    kept = (
        carry_out(kto_settings(tmp_path, llada), *changes)
        .recipe.step("train")
        .job()
        .checkpoints.all()
    )
    states = [(found.manifest["step"], found.has_optimizer_state) for found in kept]
    assert states == [(6, False), (8, True), (9, True)]
    assert {t.dtype for k in ("weights", "exp_avg") for _, t in kept[-1].tensors(k)} == {
        torch.float32
    }


def test_bfloat16_keeps_updates_that_it_cannot_represent(tmp_path, llada):
    changes = ("model.dtype=bfloat16", "train.learning_rate=1e-6")
    outcome = carry_out(kto_settings(tmp_path, llada), *changes)
    start, end = (
        starting_weights(outcome.recipe)["model.norm.weight"],
        outcome.weights()["model.norm.weight"],
    )
    assert torch.equal(end.bfloat16(), start.bfloat16()) and not torch.equal(end, start)


@pytest.mark.parametrize(
    "change",
    [
        *("pack_tokens=40", "loader_workers=2", "offload=true"),
        *("activation_checkpointing=true", "activation_checkpointing=0.5"),
    ],
)
@pytest.mark.parametrize("model", ["modernbert", "bert"])
def test_compute_settings_do_not_change_the_maths(tmp_path, request, model, change):
    model = request.getfixturevalue(model)
    plain = carry_out(kto_settings(tmp_path / "a", model))
    changed = carry_out(kto_settings(tmp_path / "b", model), f"compute.{change}")
    assert changed.curve("grad_norm") == pytest.approx(plain.curve("grad_norm"), rel=1e-3)
    assert_same_training(changed.weights(), plain.weights(), starting_weights(plain.recipe), 0.02)


@pytest.mark.parametrize(("share", "expected"), [("true", [2, 2]), ("0.5", [2, 1])])
def test_activation_checkpointing_really_recomputes(tmp_path, llada, share, expected):
    running = trainer(
        ready(tmp_path, llada, f"compute.activation_checkpointing={share}", "train.lora.r=2")
    )
    calls, mlps = [], [layer.mlp for layer in running.engine.model.network.model.layers]
    for mlp in mlps:
        mlp.register_forward_pre_hook(lambda module, _: calls.append(module))
    running.train(until=1)
    assert list(map(calls.count, mlps)) == expected


def test_a_checkpoint_that_is_written_late_holds_its_own_step(tmp_path, llada):
    changes = ("train.save_every=1", "train.keep_checkpoints=3")
    prompt, late = (ready(tmp_path / name, llada, *changes) for name in ("prompt", "late"))
    trainer(prompt).train(until=1)
    running, stepped = trainer(late), threading.Event()
    start, step = running._saving.start, running.engine.optimizer.step
    running._saving.start = lambda write: start(lambda: stepped.wait(60) and write())
    running.engine.optimizer.step = lambda: (step(), running.step == 1 and stepped.set())
    running.train()
    found, expected = (
        dict(r.step("train").job().checkpoints.at(1).tensors()) for r in (late, prompt)
    )
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_a_checkpoint_that_cannot_be_written_fails_the_run(tmp_path, llada):
    recipe = ready(tmp_path, llada, "train.save_every=1")
    running = trainer(recipe)
    recipe.step("train").job().checkpoints.folder.write_text("in the way")
    with pytest.raises(OSError, match="checkpoints"):
        running.train(until=1)


def first_moment_norm(recipe):
    moments = recipe.step("train").job().checkpoints.at(1).tensors("exp_avg")
    return torch.cat([tensor.flatten() for _, tensor in moments]).norm().item()


@pytest.mark.parametrize("limit", [0.01, 0])
@keeping_moments()
def test_the_clip_binds(tmp_path, llada, limit):
    outcome = carry_out(
        kto_settings(tmp_path, llada), f"train.max_grad_norm={limit}", "train.max_steps=1"
    )
    [norm] = outcome.curve("grad_norm")
    assert norm > 0.1
    assert first_moment_norm(outcome.recipe) == pytest.approx(0.1 * (limit or norm), rel=1e-3)


def test_a_non_finite_step_is_skipped_logged_and_counted(tmp_path, llada):
    recipe = ready(tmp_path, llada, "train.save_every=1", "train.keep_checkpoints=3")
    running = trainer(recipe)
    spoil(running, [2])
    running.train(until=2)
    job = recipe.step("train").job()
    second = {n: x.values.view(x.shape) for n, x in running.engine.pieces("weights").items()}
    torch.testing.assert_close(second, dict(job.checkpoints.at(1).tensors()), atol=0, rtol=0)
    running.train()
    first, third = (dict(checkpoint.tensors()) for checkpoint in job.checkpoints.all())
    assert all(w.isfinite().all() and not torch.equal(w, first[name]) for name, w in third.items())
    assert curve(recipe, "skipped_steps") == [0, 1, 1]
    rows = job.examples.select(job.schedule.rows_of(2)).column("row")
    assert job.curves.read()[1]["skipped_rows"] == [f"train.jsonl row {row}" for row in rows]


def test_several_non_finite_steps_in_a_row_stop_the_run(tmp_path, llada):
    running = trainer(ready(tmp_path, llada, *LONGER))
    spoil(running, [1, 3, 4, 5], math.nan)
    with pytest.raises(RunError, match=r"3 steps in a row. Step 5 held train.jsonl row"):
        running.train()
    assert [found.manifest["step"] for found in running.job.checkpoints.all()] == [2]


def test_a_step_that_is_not_finite_only_once_loses_nothing(tmp_path, llada):
    whole = carry_out(kto_settings(tmp_path / "whole", llada))
    recipe = ready(tmp_path / "broken", llada)
    running, faults = trainer(recipe), [math.nan]
    backward = running.engine.backward
    running.engine.backward = lambda loss: backward(loss + faults.pop() if faults else loss)
    running.train()
    assert not faults and curve(recipe, "skipped_steps") == [0, 0, 0]
    torch.testing.assert_close(final_weights(recipe), whole.weights(), atol=0, rtol=0)

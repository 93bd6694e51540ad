"""Each strategy on two GPUs, or on the one that there is, against float32 in one process.

The steps have uneven rows, a rank with only text, a rank with none, and a step that is skipped.
"""

from functools import cache

import pytest
import torch
import torch.distributed as dist

from tests.recipes.test_grpo import grpo_settings
from tests.support import models, vision
from tests.support.monet import monet_settings
from tests.support.runs import (
    assert_same_training,
    carry_out,
    curve,
    final_weights,
    kto_rows,
    kto_settings,
    prepared,
    starting_weights,
    trainer,
)
from vlmcore.train.ranks import own_rank, rank_count

pytestmark = pytest.mark.xdist_group("ranks")
BF16 = "model.dtype=bfloat16"
COMMON = ["train.global_batch=2", "train.epochs=2", "train.learning_rate=2e-3"]


def train(settings, changes, step, until=None, skipped=3):
    running = trainer(prepared(settings, *changes), step, rank_count())
    backward = running.engine.backward

    def spoiled(loss):
        is_now = running.step + 1 == skipped and own_rank() == rank_count() - 1
        backward(loss * torch.nan if is_now else loss)

    running.engine.backward = spoiled
    running.train(until)


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """A function from a recipe to its settings, its step, and the step that comes before."""
    new = tmp_path_factory.mktemp
    qwen, llada = vision.write_own_qwen(new("qwen"), width=64), models.write_llada(new("llada"), 64)

    def case(name):
        if name == "sft":
            settings = vision.sft_settings(new(name), qwen, vision.chat_rows()[:3])
            settings["train"]["parts"] = ["vision_tower", "projector", "language_model"]
            return settings, "train", "prepare"
        if name == "elbo_kto":
            return kto_settings(new(name), llada, kto_rows(3)), "train", "bref"
        if name == "grpo":
            return grpo_settings(new(name), qwen), "train", "prepare"
        settings = monet_settings(new(name), qwen)
        settings["monet"] |= {"stage1": {"max_steps": 1}}
        return settings, "stage2", "teacher_reps"

    return case


@pytest.fixture(scope="module")
def in_float32(cases):
    @cache
    def trained(name):
        settings, step, before = cases(name)
        carry_out(settings, *COMMON, until=before)
        train(settings, COMMON, step)
        return prepared(settings, *COMMON)

    return trained


@pytest.mark.parametrize(
    ("name", "compute"),
    [
        ("sft", "strategy=ddp loader_workers=2"),
        ("sft", "strategy=fsdp"),
        ("sft", "strategy=zero2"),
        ("sft", "strategy=zero3 activation_checkpointing=true"),
        ("elbo_kto", "strategy=ddp offload=true"),
        ("elbo_kto", "strategy=zero2 offload=true"),
        ("elbo_kto", "strategy=zero3 offload=true"),
        ("elbo_kto", "strategy=fsdp offload=true"),
    ],
)
def test_bfloat16_resumes_and_follows_float32(cases, in_float32, gpu_ranks, name, compute):
    (settings, step, before), expected = cases(name), in_float32(name)
    changes = [*COMMON, BF16, *(f"compute.{own}" for own in compute.split())]
    found = carry_out(settings, *changes, until=before).recipe
    gpu_ranks.run(train, settings, [*changes, "train.save_every=1"], step, until=1)
    gpu_ranks.run(train, settings, changes, step)
    assert curve(found, "skipped_steps") == [0, 0, 1, 1]
    assert curve(found, "loss") == pytest.approx(curve(expected, "loss"), rel=0.02, abs=0.03)
    start, rounded = starting_weights(expected), starting_weights(found)
    moved = {key: w - rounded[key] + start[key] for key, w in final_weights(found).items()}
    assert_same_training(moved, final_weights(expected), start, 0.2)


@pytest.mark.parametrize(("name", "strategy"), [("monet", "fsdp"), ("grpo", "zero3")])
def test_sharded_ranks_generate_in_step(cases, gpu_ranks, name, strategy):
    settings, step, before = cases(name)
    changes = [*COMMON, BF16, "precompute.image_features=true"]
    recipe = carry_out(settings, *changes, until=before).recipe
    changes.append(f"compute.strategy={strategy}")
    gpu_ranks.run(train, settings, changes, step, until=2, skipped=1)
    assert curve(recipe, "skipped_steps", step) == [1, 1]
    assert curve(recipe, "grad_norm", step)[1] > 0


def reduce_on_the_host():
    dist.all_reduce(torch.ones(1))


def reduce_in_either_order():
    groups, ones = [dist.new_group(), dist.new_group()], torch.ones(1).cuda()
    groups = groups[::-1] if own_rank() else groups
    for work in [dist.all_reduce(ones.clone(), group=own, async_op=True) for own in groups]:
        work.wait()


@pytest.mark.pretend_gpu
@pytest.mark.parametrize(
    ("planted", "cause"),
    [(reduce_on_the_host, "on the host"), (reduce_in_either_order, "collectives differ")],
)
def test_a_planted_fault_that_gloo_forgives_is_caught(gpu_ranks, planted, cause):
    with pytest.raises(AssertionError, match=cause):
        gpu_ranks.run(planted)

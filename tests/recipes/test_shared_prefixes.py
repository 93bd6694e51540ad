"""What rows have in common is read once, and gives what each row gives alone."""

from contextlib import contextmanager
from itertools import pairwise

import pytest
import torch

from tests.support.models import WORDS
from tests.support.runs import assert_same_training, carry_out, prepared, starting_weights
from tests.support.vision import picture, sft_settings, turn
from vlmcore.steps.imitation.encoder import as_prompts
from vlmcore.steps.imitation.objective import SftPack, score

SYSTEM = turn("system", " ".join(WORDS * 2))


def questions(folder, model, system=(SYSTEM,)):
    """Three of each of two images, whose sizes are equal so that their tokens are, and one more."""
    asked = [turn("user", *[3 + n % 2] * (n < 6), f"What is {WORDS[n]}?") for n in range(7)]
    rows = [{"messages": [*system, x, turn("assistant", WORDS[-n])]} for n, x in enumerate(asked)]
    settings = sft_settings(folder, model, rows)
    for number in (3, 4):
        picture(200, 200, number).save(folder / f"{number}.png")
    return settings


@contextmanager
def tokens_read(model):
    counts, norm = [], model.language_model.norm
    with norm.register_forward_hook(lambda _, args, __: counts.append(args[0].shape[1])):
        yield counts


@pytest.mark.parametrize("family", ["own:qwen3_vl", "own:qwen2_5_vl", "llava", "idefics3"])
def test_the_gradient_and_the_answers_are_those_of_the_rows_taken_singly(tmp_path, vlm, family):
    recipe = prepared(questions(tmp_path, vlm(family)))
    rows, processing = list(recipe.rows()["train"]), recipe.processing
    model = recipe.family.load(recipe.source, "float32").requires_grad_()

    def outcome(packs):
        model.zero_grad()
        with tokens_read(model) as counts:
            losses = torch.cat([score(model, SftPack.of(processing, own))[0] for own in packs])
        losses.sum().backward()
        found = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
        prompts = (processing.prompts(as_prompts(own)) for own in packs)
        answers = [answer for pack in prompts for answer in model.answers(pack, 4, [0])]
        return losses, found, answers, sum(counts)

    together, singly = outcome([rows]), outcome([[row] for row in rows])
    torch.testing.assert_close(together[0], singly[0], atol=1e-4, rtol=1e-5)
    assert_same_training(together[1], singly[1], tolerance=1e-5)
    assert together[2] == singly[2] and together[3] < singly[3] / 2


def test_pairs_about_one_image_train_as_they_do_in_packs_of_their_own(tmp_path, vlm):
    asked = [[SYSTEM, turn("user", n % 2, f"What is {n}?")] for n in range(4)]
    rows = [{"prompt": own, "chosen": "a cat", "rejected": "two dogs"} for own in asked]
    settings = sft_settings(tmp_path, vlm("own:qwen3_vl"), rows) | {"recipe": "dpo"}
    del settings["sft"]
    together, singly = (
        carry_out(settings, f"compute.pack_tokens={n}", f"store.path={tmp_path}/{n}")
        for n in (4096, 1)
    )
    assert_same_training(together.weights(), singly.weights(), starting_weights(singly.recipe))


def test_rows_are_grouped_only_where_that_spares_the_model_an_image(tmp_path, vlm):
    def job(settings, *changes):
        return prepared(settings, *changes).step("train").job()

    settings = questions(tmp_path / "a", vlm("own:qwen3_vl"), system=())
    grouped, shuffled = job(settings), job(settings, "train.group_by_image=false")
    assert grouped.entry.key != shuffled.entry.key and shuffled.schedule.groups is None
    order = [row for step in (1, 2, 3) for row in grouped.schedule.rows_of(step)]
    images = [str([x["digest"] for x in grouped.examples[row]["images"]]) for row in order]
    assert sum(a != b for a, b in pairwise(images)) == 2

    one_each = sft_settings(tmp_path / "b", vlm("own:qwen3_vl"))
    assert job(one_each).entry.key == job(one_each, "train.group_by_image=false").entry.key


def test_an_images_rows_share_a_shard_wherever_the_file_has_them(tmp_path, vlm):
    settings = questions(tmp_path, vlm("own:qwen3_vl"))
    settings |= {"recipe": "distill", "distill": {"teacher": settings["model"]["path"]}}
    del settings["sft"]
    recipe = prepared(settings, "precompute.shard_rows=3")
    [job] = [job for step in recipe.steps[1:-2] for job in step.tables().values()]
    shards = job.cut(job.missing(), recipe.config.precompute)
    rows = [job.examples.with_keys(keys).column("row").tolist() for keys in shards]
    assert rows == [[1, 3, 5], [2, 4, 6], [7]]

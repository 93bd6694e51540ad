"""Each rank reads and writes its own part, and no more."""

import warnings
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from safetensors import safe_open

from tests.support import ranks
from tests.support.any_model import settings_for
from tests.support.runs import carry_out, final_weights, prepared, trainer
from vlmcore.models.loading import deferred as weights
from vlmcore.store.checkpoints import WEIGHTS, Checkpoints, Share
from vlmcore.store.deferred import Deferred, read
from vlmcore.store.tensor_files import TensorPiece

on_two_ranks = [pytest.mark.slow, pytest.mark.xdist_group("ranks")]


def train_and_watch(settings, *overrides):
    numbers = Counter()

    def counted(tensor):
        def reader(span):
            numbers["read"] += (found := read(tensor, span)).numel()
            return found

        numbers["stored"] += tensor.numel()
        return Deferred(tensor, reader)

    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        recipe = prepared(settings, *overrides)
        patch.setattr(weights, "mapped", counted)
        trainer(recipe, ranks=2).train()
    groups = dist.distributed_c10d._world.pg_map
    timeouts = [group._get_backend(torch.device("cpu")).options._timeout for group in groups]
    return numbers["read"] / numbers["stored"], timeouts, [str(own.message) for own in warned]


@pytest.mark.parametrize(
    "strategy", [pytest.param(own, marks=on_two_ranks) for own in ("ddp", "zero2", "zero3", "fsdp")]
)
def test_ranks_divide_the_reading_and_the_writing(tmp_path, tiny, two_ranks, strategy):
    settings = settings_for(tmp_path, tiny("llama"))
    changes = ("train.lora=null", "train.max_steps=1", f"compute.strategy={strategy}")
    for share, timeouts, warned in two_ranks.run(train_and_watch, settings, *changes):
        assert share == pytest.approx(0.5 if strategy in ("zero3", "fsdp") else 1, abs=0.02)
        assert set(timeouts) == {ranks.TIMEOUT} and (len(timeouts) > 1 or strategy != "zero2")
        assert not [text for text in warned if "_tensor` is deprecated" in text]
    [saved] = prepared(settings, *changes).step("train").job().checkpoints.all()
    sizes = [facts["bytes"] for facts in saved.manifest["files"].values()]
    assert len(sizes) == 6 and max(sizes) < 1.1 * min(sizes)
    for name in saved.manifest["files"]:
        with safe_open(saved.folder / name, "pt") as file:
            assert file.keys()


@pytest.mark.parametrize("strategy", [pytest.param("fsdp", marks=on_two_ranks)])
def test_damage_to_one_ranks_file_sends_all_back(tmp_path, tiny, two_ranks, strategy):
    settings = settings_for(tmp_path, tiny("llama"))
    changes = ("train.max_steps=2", "train.save_every=1", f"compute.strategy={strategy}")
    two_ranks.run(ranks.train, settings, *changes)
    recipe = prepared(settings, *changes)
    expected = {name: x.clone() for name, x in final_weights(recipe).items()}
    path = recipe.step("train").job().checkpoints.at(2).folder / "weights-0001.safetensors"
    path.write_bytes(path.read_bytes()[:-4] + b"\x01\x02\x03\x04")
    two_ranks.run(ranks.train, settings, *changes)
    torch.testing.assert_close(final_weights(recipe), expected, atol=0, rtol=0)
    assert carry_out(settings, *changes[:2], until="train").recipe.step("train").job().is_finished()


def test_a_checkpoint_appears_only_with_its_last_part(tmp_path):
    checkpoints, whole = Checkpoints(tmp_path), torch.arange(6.0).view(2, 3)
    for rank in (2, 0, 1):
        assert checkpoints.all() == []
        piece = TensorPiece(whole.shape, 2 * rank, whole.flatten()[2 * rank :][:2])
        assert checkpoints.write(5, {WEIGHTS: {"w": piece}}, {}, Share(rank, 3)) == (rank == 1)
    [saved] = checkpoints.all()
    assert saved.step == 5 and torch.equal(dict(saved.tensors())["w"], whole)
    assert {path.name for path in saved.folder.iterdir()} == {
        *saved.manifest["files"],
        "manifest.json",
    }

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support.models import edit_weights, tokenizer
from tests.support.runs import kto_rows, kto_settings, prepared
from vlmcore.config.compute import PrecomputeSettings
from vlmcore.errors import RunError
from vlmcore.hardware import local_device
from vlmcore.precompute.shards import ShardComputer


def poisoned(folder, llada):
    """Settings in which row 6 alone makes the model give NaN."""
    model, rows = shutil.copytree(llada, folder / "model"), kto_rows(12)
    [token] = tokenizer().encode("~")
    edit_weights(
        model, lambda weights: weights["model.transformer.wte.weight"][token].fill_(torch.nan)
    )
    rows[5]["prompt"] += "~"
    return kto_settings(folder, model, rows)


def computer(settings, pack_tokens=512):
    job = prepared(settings).step("bref").tables()["bref"]
    return ShardComputer(job, job.load(local_device()), pack_tokens)


def test_a_row_that_fails_alone_is_named_and_fails_its_shard(tmp_path, llada):
    worker = computer(poisoned(tmp_path, llada))
    keys = worker.job.missing()
    with pytest.raises(RunError, match=r"train\.jsonl row 6: its b is not finite"):
        worker.compute(keys)
    assert worker.job.missing() == keys
    assert list(worker.compute(keys, may_fail=1)) == worker.job.missing() == [keys[5]]


def test_out_of_memory_halves_the_pack_and_gives_the_same_values(tmp_path, llada):
    roomy, tight = (computer(kto_settings(tmp_path / name, llada)) for name in "ab")

    def allocate(_, args):
        torch.empty(2**50 if args[0].numel() > 150 else 1, device=args[0].device)

    keys = roomy.job.missing()
    roomy.compute(keys)
    with tight.model.network.get_input_embeddings().register_forward_pre_hook(allocate):
        assert tight.compute(keys) == {}
    assert tight.pack_tokens == 128
    for key in keys:
        assert tight.job.table[key]["b"] == pytest.approx(roomy.job.table[key]["b"], abs=1e-3)


def test_shards_are_cut_by_rows_and_by_bytes(tmp_path, llada):
    job = prepared(kto_settings(tmp_path, llada)).step("bref").tables()["bref"]
    keys, [size, *_] = job.missing(), job.sizes(job.missing())
    assert list(map(len, job.cut(keys, PrecomputeSettings(shard_rows=5)))) == [5, 5, 2]
    assert list(map(len, job.cut(keys, PrecomputeSettings(shard_bytes=4 * size)))) == [4, 4, 4]


def test_the_default_shard_grows_with_the_rows(tmp_path, llada):
    job = prepared(kto_settings(tmp_path, llada)).step("bref").job()
    keys = job.missing()[:1] * 700
    for copies, rows in ((1, 256), (50_000, 600)):
        many = replace(job, examples=job.examples.select(np.tile(np.arange(12), copies)))
        assert len(many.cut(keys, PrecomputeSettings())[0]) == rows

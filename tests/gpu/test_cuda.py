"""Kernels, precisions and what the driver says."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.kernels.test_attention import dense_attention
from tests.models.test_masked import load, random_pack
from tests.support import vision
from tests.support.runs import (
    carry_out,
    write_rows,
)
from vlmcore.config.compute import Compute
from vlmcore.doctor.cards import Cards, check_driver
from vlmcore.doctor.devices import check_attention
from vlmcore.hardware import find_hardware, local_device
from vlmcore.kernels.attention import Call, Packed
from vlmcore.kernels.masks import derive, mask_count, mask_positions, torch_cuda_keys

BF16 = "model.dtype=bfloat16"


@pytest.mark.real_gpu
@pytest.mark.parametrize("length", [1, 20, 257, 4096, 32768])
def test_a_gpus_masks_are_rebuilt_without_one(length):
    for base in (0, 42, 2**63, 2**64 - 1, *range(100, 120)):
        seed = derive(base, 1, 1)
        drawn = torch.rand(
            length, device="cuda", generator=torch.Generator("cuda").manual_seed(seed)
        )
        assert np.array_equal(torch_cuda_keys(seed, length), drawn.cpu().numpy())
        expected = drawn.argsort()[: mask_count(base, 1, length)].sort().values
        assert mask_positions(base, 1, length, "torch_cuda").tolist() == expected.tolist()


@pytest.mark.real_gpu
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("reach", [None, 64])
@pytest.mark.parametrize(("kv_heads", "size"), [(16, 128), (2, 128), (16, 80), (16, 72)])
def test_flash_attention_equals_a_dense_mask(causal, reach, kv_heads, size):
    torch.manual_seed(0)
    lengths = [700, 1, 130, 333]
    shapes = [(sum(lengths), heads, size) for heads in (16, kv_heads, kv_heads)]
    inputs = [
        (torch.randn(shape, device=local_device()) / 2).bfloat16().requires_grad_()
        for shape in shapes
    ]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        found = Packed.of(lengths, causal, inputs[0].device)(*inputs, Call(0, 0.3, reach))
    assert any("varlen" in event.name for event in profile.events())
    expected = dense_attention(*(x.float() for x in inputs), lengths, causal, reach).bfloat16()
    upstream = torch.randn_like(found)
    torch.testing.assert_close(
        [found, *torch.autograd.grad(found, inputs, upstream)],
        [expected, *torch.autograd.grad(expected, inputs, upstream)],
        atol=0.06,
        rtol=0.03,
    )


@pytest.mark.parametrize("model", ["modernbert", "llada", "bert"])
def test_masked_models_agree_with_the_cpu(request, model):
    folder, pack = request.getfixturevalue(model), random_pack([200, 5, 90])
    expected = load(folder).log_probs(pack)
    torch.testing.assert_close(
        load(folder).cuda().log_probs(pack).cpu(), expected, atol=1e-3, rtol=0
    )
    assert (load(folder, "bfloat16").cuda().log_probs(pack).cpu() - expected).abs().mean() < 0.05


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl_moe"])
def test_sft_evaluates_alike_in_both_precisions(tmp_path, family):
    model = vision.write_own_qwen(tmp_path / "model", family, width=128)
    settings = vision.sft_settings(tmp_path, model)
    held_out = f"data.eval={write_rows(tmp_path / 'eval.jsonl', vision.chat_rows())}"
    exact, rounded = (
        carry_out(settings, held_out, "train.lora.r=4", *more).recipe.step("evaluate").results()
        for more in ([], [BF16])
    )
    for name in ("loss_before", "loss"):
        assert rounded.metrics[name] == pytest.approx(exact.metrics[name], abs=0.05)
    pairs = zip(exact.samples, rounded.samples, strict=True)
    assert sum(a["before"] == b["before"] for a, b in pairs) >= 2


@pytest.mark.real_gpu
def test_a_child_process_finds_the_gpu_by_its_uuid():
    [uuid] = find_hardware(Compute(devices=1)).gpus
    code = "import torch; print(torch.cuda.get_device_properties(0).uuid)"
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": uuid}
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).strip()
        in uuid
    )


@pytest.mark.real_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_doctor_finds_the_cards_and_their_attention_sound(dtype):
    cards = Cards.here(find_hardware(Compute()))
    assert check_driver(cards).state == "passed" and len(cards.seen) == 1
    assert check_attention(local_device(), dtype).state == "passed"

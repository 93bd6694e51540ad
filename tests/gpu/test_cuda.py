"""What only a GPU can show. These go through vlmcore alone, and need no download."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.kernels.test_attention import dense_attention
from tests.models.test_masked import load, random_pack
from tests.support import models, vision
from tests.support.runs import (
    assert_same_training,
    carry_out,
    curve,
    final_weights,
    kto_settings,
    prepared,
    starting_weights,
    trainer,
    write_rows,
)
from vlmcore.config.compute import Compute
from vlmcore.doctor.cards import Cards, check_driver
from vlmcore.doctor.devices import check_attention
from vlmcore.hardware import find_hardware, local_devices
from vlmcore.kernels.attention import Call, Packed
from vlmcore.kernels.masks import derive, mask_count, mask_positions, torch_cuda_keys

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("gpu")]
BF16 = "model.dtype=bfloat16"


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


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("reach", [None, 64])
@pytest.mark.parametrize(("kv_heads", "size"), [(16, 128), (2, 128), (16, 80), (16, 72)])
def test_flash_attention_equals_a_dense_mask(causal, reach, kv_heads, size):
    torch.manual_seed(0)
    lengths = [700, 1, 130, 333]
    shapes = [(sum(lengths), heads, size) for heads in (16, kv_heads, kv_heads)]
    inputs = [
        (torch.randn(shape, device="cuda") / 2).bfloat16().requires_grad_() for shape in shapes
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


@pytest.fixture(scope="module")
def process_group(tmp_path_factory):
    with pytest.MonkeyPatch.context() as environment:
        for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}.items():
            environment.setenv(name, value)
        meeting = f"file://{tmp_path_factory.mktemp('group')}/store"
        torch.distributed.init_process_group("nccl", meeting, world_size=1, rank=0)
        yield
        torch.distributed.destroy_process_group()


CHANGES = [
    ["compute.strategy=single"],
    ["compute.strategy=single", "compute.offload=true", "compute.loader_workers=2"],
    ["compute.strategy=single", "compute.compile=true"],
    ["compute.strategy=fsdp"],
    ["compute.strategy=fsdp", "compute.offload=true"],
    ["compute.strategy=zero2"],
    ["compute.strategy=zero2", "compute.offload=true"],
    ["compute.strategy=zero3", "compute.activation_checkpointing=true"],
    ["compute.strategy=zero3", "compute.offload=true"],
]


@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize("changes", CHANGES, ids=" ".join)
@pytest.mark.parametrize("recipe", ["elbo_kto", "sft"])
def test_bfloat16_training_resumes_and_follows_float32(tmp_path, recipe, changes):
    common = ["train.epochs=3", "train.save_every=2", "train.learning_rate=2e-4"]
    if recipe == "sft":
        model, settings = vision.write_own_qwen(tmp_path / "model", width=128), vision.sft_settings
        common.append("train.parts=[vision_tower, projector, language_model]")
    else:
        model, settings = models.write_llada(tmp_path, width=128), kto_settings
    expected = carry_out(settings(tmp_path.with_name(f"{tmp_path.name}-a"), model), *common)
    changes = [*common, *changes, BF16, "compute.pack_tokens=150"]
    until = "bref" if recipe == "elbo_kto" else "prepare"
    found = carry_out(
        settings(tmp_path.with_name(f"{tmp_path.name}-b"), model), *changes, until=until
    ).recipe
    trainer(found).train(until=3)
    trainer(found).train()
    assert curve(found, "loss") == pytest.approx(expected.curve("loss"), rel=0.02, abs=0.03)
    start, rounded = starting_weights(expected.recipe), starting_weights(found)
    moved = {name: w - rounded[name] + start[name] for name, w in final_weights(found).items()}
    assert_same_training(moved, expected.weights(), start, 0.2)
    if recipe == "elbo_kto":
        assert curve(found, "margin_abs")[0] < 0.05


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"])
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


def test_a_child_process_finds_the_gpu_by_its_uuid():
    [uuid] = find_hardware(Compute(devices=1)).gpus
    code = "import torch; print(torch.cuda.get_device_properties(0).uuid)"
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": uuid}
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).strip()
        in uuid
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_doctor_finds_the_cards_and_their_attention_sound(dtype):
    cards = Cards.here(find_hardware(Compute()))
    assert check_driver(cards).state == "passed" and len(cards.seen) == torch.cuda.device_count()
    assert check_attention(torch.device("cuda"), dtype).state == "passed"


def test_a_model_on_two_cards_gives_one_cards_values(tmp_path, llada):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    job = prepared(kto_settings(tmp_path, llada)).step("bref").job()
    with torch.no_grad():
        one, two = (
            job.computation.compute(job.load(*local_devices(count)), list(job.examples), 512)
            for count in (1, 2)
        )
    torch.testing.assert_close(two, one)

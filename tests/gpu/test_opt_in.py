"""The settings that only change a GPU's speed: each must give what the plainest way does."""

import pytest
import torch

from tests.kernels.test_block_sparse import KINDS, ruled
from tests.support.chair import chair_settings
from tests.support.monet import monet_settings
from tests.support.runs import carry_out
from tests.support.vision import write_own_qwen
from vlmcore.hardware import local_device
from vlmcore.kernels.attention import Call
from vlmcore.kernels.block_sparse import BlockSparse


@pytest.mark.real_gpu
@pytest.mark.parametrize("kind", KINDS)
def test_flex_attention_and_its_gradient_equal_the_plain_twin(kind):
    torch.manual_seed(0)
    device, call = local_device(), Call(0, 0.3)
    plain = ruled(kind, device)
    states = [
        (torch.randn(plain.as_rule()[1], heads, 128, device=device) / 2).bfloat16().requires_grad_()
        for heads in (16, 2, 2)
    ]
    found, expected = BlockSparse(plain, device)(*states, call), plain(*states, call)
    upstream = torch.randn_like(found)
    torch.testing.assert_close(
        [found, *torch.autograd.grad(found, states, upstream)],
        [expected, *torch.autograd.grad(expected, states, upstream)],
        atol=0.08,
        rtol=0.03,
    )


@pytest.mark.parametrize(
    "change",
    [
        pytest.param("compute.flex_attention=true", marks=pytest.mark.real_gpu),
        pytest.param("compute.compile=true", marks=pytest.mark.real_gpu),
        "precompute.image_features=true compute.activation_checkpointing=0.5",
    ],
)
@pytest.mark.parametrize(
    ("settings", "step"), [(monet_settings, "stage2"), (chair_settings, "train")]
)
def test_a_run_follows_the_plain_one(tmp_path, settings, step, change):
    model = write_own_qwen(tmp_path / "model", width=128)
    plain = "model.dtype=bfloat16", "precompute.image_features=false"
    expected = carry_out(settings(tmp_path / "a", model), *plain, until=step)
    found = carry_out(settings(tmp_path / "b", model), *plain, *change.split(), until=step)
    for name, tolerance in (("loss", 0.05), ("grad_norm", 0.2)):
        assert found.curve(name, step) == pytest.approx(expected.curve(name, step), tolerance)

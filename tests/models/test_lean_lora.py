"""The lean LoRA layer against PEFT's own."""

from copy import deepcopy

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn

from vlmcore.models.modules.lora import LeanLinear, make_lean


@pytest.mark.parametrize(
    ("settings", "is_lean"),
    [
        ({}, True),
        ({"use_rslora": True, "lora_dropout": 0.3}, True),
        ({"use_dora": True}, False),
        ({"lora_bias": True}, False),
    ],
)
@pytest.mark.parametrize("state", ["active", "disabled", "merged"])
def test_it_gives_pefts_values_and_gradients(settings, is_lean, state):
    torch.manual_seed(0)
    config = LoraConfig(
        r=3, lora_alpha=5, target_modules=["0"], init_lora_weights=False, **settings
    )
    stock = inject_adapter_in_model(config, nn.Sequential(nn.Linear(8, 6)))
    make_lean(lean := deepcopy(stock))
    assert isinstance(lean[0], LeanLinear) == is_lean
    x, found = torch.randn(2, 5, 8, requires_grad=True), []
    for network in (stock, lean):
        if state == "merged":
            network[0].merge()
        network[0].enable_adapters(state != "disabled")
        torch.manual_seed(1)
        inputs = [x, *(weight for weight in network.parameters() if weight.requires_grad)]
        output = network(x)
        found.append((output, torch.autograd.grad(output.sin().sum(), inputs, allow_unused=True)))
    torch.testing.assert_close(*found)

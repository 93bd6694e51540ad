"""Models that no one process could hold: deferred weights, exports, and layers on many devices."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.support.any_model import settings_for
from tests.support.cli import invoke
from tests.support.runs import carry_out
from vlmcore.errors import InputError
from vlmcore.hardware import GIB, Hardware
from vlmcore.models.families.registry import family_of
from vlmcore.models.loading import layout
from vlmcore.models.loading.deferred import materialise
from vlmcore.models.source import Source
from vlmcore.store.deferred import Deferred

CPU = torch.device("cpu")


def assert_deferred_equals_stock(source, dtype, merge=True):
    family = family_of(source)
    stock, found = (family.load(source, dtype, merge, deferred) for deferred in (False, True))
    held = [n for n, x in found.named_parameters() if not isinstance(x, Deferred)]
    assert [name for name in held if ".lora_" not in name] == []
    materialise(found, CPU)
    assert [*dict(found.named_parameters())] == [*dict(stock.named_parameters())]  # so, as tied
    for kind in ("named_parameters", "named_buffers"):
        tensors = (dict(getattr(model, kind)()) for model in (found, stock))
        torch.testing.assert_close(*tensors, atol=0, rtol=0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "kind", ["qwen3_moe", "gpt2", "mamba", "own:qwen3_vl_moe", "llada", "bert"]
)
def test_deferred_weights_are_the_stock_loaders(request, tiny, vlm, kind, dtype):
    folder = request.getfixturevalue(kind) if kind in ("llada", "bert") else None
    assert_deferred_equals_stock(
        Source(folder=folder or (vlm if ":" in kind else tiny)(kind)), dtype
    )


@pytest.mark.parametrize(
    "change", ["lora=null", "lora.bias=all", "lora.dora=true", "lora.experts=true"]
)
def test_so_are_those_under_adapters_and_checkpoints(tmp_path, tiny, change):
    settings = settings_for(tmp_path, tiny("qwen3_moe"))
    job = carry_out(settings, f"train.{change}", until="train").recipe.step("train").job()
    twice = [job.checkpoints.all()[-1].folder] * 2
    for merge in (True, False):
        assert_deferred_equals_stock(
            Source(folder=job.source.folder, overlays=twice), "float32", merge
        )


def test_an_export_in_several_files_loads_as_it_came(tmp_path, tiny, monkeypatch):
    monkeypatch.setattr(layout, "FILE_BYTES", 100_000)
    invoke("export", folder := tiny("qwen3_moe"), tmp_path / "out")
    files = list((tmp_path / "out").glob("model-*-of-*.safetensors"))
    written = {name: x for path in files for name, x in load_file(path).items()}
    assert len(files) > 2 and any(".experts.1." in name for name in written)
    torch.testing.assert_close(written, load_file(folder / "model.safetensors"), atol=0, rtol=0)
    found, stock = map(AutoModelForCausalLM.from_pretrained, (tmp_path / "out", folder))
    torch.testing.assert_close(found.state_dict(), stock.state_dict(), atol=0, rtol=0)


def test_a_model_gets_as_few_cards_as_hold_it():
    node = Hardware(8, 79 * GIB, ("GPU",) * 8)
    assert [node.devices_for(2 * n * 10**9) for n in (8, 32, 38, 73, 235, 320)] == [
        1,
        1,
        2,
        3,
        7,
        8,
    ]
    assert Hardware(2, GIB).devices_for(10**12) == 1 and node.devices_for(0, 4) == 4
    with pytest.raises(InputError, match="takes 931 GiB, and a node's GPUs have 632"):
        node.devices_for(10**12)
    with pytest.raises(InputError, match="devices_per_model is 9, of 8 on a node"):
        node.devices_for(0, 9)

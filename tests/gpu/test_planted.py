"""The pretend GPU catches what a CPU lets through. Each test breaks one line of the product."""

import inspect
import textwrap

import pytest

from tests.recipes.test_grpo import grpo_settings
from tests.support.pretend_gpu import log
from tests.support.runs import carry_out
from vlmcore.errors import RunError
from vlmcore.kernels.attention import Packed
from vlmcore.kernels.cache import Cache
from vlmcore.models.decoding import decoder
from vlmcore.models.staged import StagedModel

pytestmark = pytest.mark.pretend_gpu


def plant(monkeypatch, owner, name, right, wrong):
    source = textwrap.dedent(inspect.getsource(function := getattr(owner, name)))
    assert source.count(right) == 1
    exec(source.replace(right, wrong), function.__globals__, defined := {})
    monkeypatch.setattr(owner, name, defined[name])


@pytest.mark.parametrize(
    ("owner", "name", "right", "wrong", "cause"),
    [
        (StagedModel, "embed", "x.to(self.device, non_blocking=True)", "x", "mixes cpu and gpu"),
        (Cache, "_slots", ", device=self._rows.device", "", "mixes cpu and gpu"),
        (Packed, "of", ", dtype=torch.int32", "", "needs offsets in int32"),
        (decoder.Decoder, "choose", "self._stops", "self._stops.cpu().to(token)", "a graph"),
    ],
)
def test_a_planted_fault_is_caught(tmp_path, tiny, monkeypatch, owner, name, right, wrong, cause):
    settings = grpo_settings(tmp_path, tiny("llama"))
    settings["compute"] = {"cuda_graphs": True}
    monkeypatch.setattr(decoder, "runs_and_waits", lambda step: step())  # or it would fall back
    plant(monkeypatch, owner, name, right, wrong)
    with pytest.raises(RunError, match=cause):
        carry_out(settings, "model.dtype=bfloat16")
    assert cause in log.faults[0]
    log.faults.clear()

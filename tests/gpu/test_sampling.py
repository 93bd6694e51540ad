"""The decoder and `grpo` on a GPU, with and without CUDA graphs."""

import pytest
import torch

from tests.models.test_decoder import LIMIT, answers, loaded  # noqa: F401
from tests.recipes.test_grpo import grpo_settings
from tests.support.runs import carry_out
from tests.support.vision import write_own_qwen

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("gpu")]


def test_a_cuda_graph_writes_the_same_answers(loaded, monkeypatch):  # noqa: F811
    model, wanted = loaded[0].cuda(), [(n % 3, n, 1 + 5 * n % LIMIT) for n in range(14)]
    expected = answers(loaded, wanted, slots=5)
    monkeypatch.setattr(model, "cuda_graphs", True)
    for found, own in zip(answers(loaded, wanted, slots=5), expected, strict=True):
        assert found.ids == own.ids
        torch.testing.assert_close(found.scores, own.scores, atol=1e-3, rtol=0)


@pytest.mark.parametrize("graphs", ["false", "true"])
def test_training_rounds_as_sampling_did(tmp_path, graphs):
    settings = grpo_settings(tmp_path / "run", write_own_qwen(tmp_path / "model", width=256))
    outcome = carry_out(settings, "model.dtype=bfloat16", f"compute.cuda_graphs={graphs}")
    assert max(outcome.curve("ratio_gap")[::2]) < 0.1 and max(outcome.curve("grad_norm")) > 0

"""The decoder and `grpo` on a GPU, with and without CUDA graphs."""

from functools import partial

import pytest
import torch

from benchmarks.survey.building import write_text_model
from tests.models.test_decoder import LIMIT, answers
from tests.recipes.test_grpo import grpo_settings
from tests.support.any_model import TEXT_MODELS
from tests.support.monet import monet_settings
from tests.support.runs import carry_out, prepared
from tests.support.vision import write_own_qwen
from vlmcore.models.decoding import decoder
from vlmcore.models.decoding.decoder import AnswerRequest
from vlmcore.models.families.registry import family_of
from vlmcore.models.loading.tokens import train_rows
from vlmcore.models.source import Source
from vlmcore.recipes.monet.generation import LatentDecoder


def with_and_without_graphs(model, monkeypatch, write):
    """Both results, and how many graphs were captured."""
    plain, captures, capture = write(), [], decoder.captured
    monkeypatch.setattr(decoder, "captured", lambda step: captures.append(0) or capture(step))
    model.cuda_graphs = True
    return write(), plain, len(captures)


@pytest.mark.parametrize("kind", ["llama", "gemma", "dynamic rope"])
def test_a_cuda_graph_writes_the_same_answers(tmp_path, gpu, monkeypatch, caplog, kind):
    """Gemma scales its trained token rows. Dynamic RoPE waits, so it must go on without a graph."""
    rope = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}
    shape = TEXT_MODELS["llama"] | (rope if kind == "dynamic rope" else {})
    source = Source(
        folder=write_text_model(tmp_path, kind if kind == "gemma" else "llama", **shape)
    )
    family, wanted = family_of(source), [(n % 3, n, 1 + 5 * n % LIMIT) for n in range(14)]
    model, processing = family.load(source, "float32"), family.read_processing(source)
    train_rows(model.network, [5, 9])
    write = partial(answers, (model.to(gpu), processing), wanted, slots=5)
    found, expected, captures = with_and_without_graphs(model, monkeypatch, write)
    assert [own.ids for own in found] == [own.ids for own in expected]
    torch.testing.assert_close(
        *([own.scores for own in x] for x in (found, expected)), atol=1e-3, rtol=0
    )
    assert captures in ([0] if kind == "dynamic rope" else [1, 2, 3, 4])
    assert ("cannot be a CUDA graph" in caplog.text) == (kind == "dynamic rope")


def test_a_cuda_graph_writes_the_same_latents(tmp_path, gpu, vlm, monkeypatch):
    recipe = prepared(monet_settings(tmp_path, vlm("own:qwen3_vl")), "monet.hide_latents=true")
    model, view = recipe.family.load(recipe.base, "float32").to(gpu), recipe.views["stage3"]
    pack, structure = view.pack(list(recipe.prepared["train"].examples))
    own = LatentDecoder(model, view, 12, keeps_scores=True, opens_after=[0, 1, 2])
    prompts = own.roll_out(model.embed(pack), structure)
    write = partial(
        own.answer, [AnswerRequest(prompts, n, n, 12) for n in range(3)], 2, max(pack.lengths)
    )
    found, expected, captures = with_and_without_graphs(model, monkeypatch, write)
    assert captures and [x.ids for x in found] == [x.ids for x in expected]
    torch.testing.assert_close(
        *([own.latents for own in x] for x in (found, expected)), atol=1e-3, rtol=0
    )


def test_training_rounds_as_sampling_did(tmp_path):
    settings = grpo_settings(tmp_path / "run", write_own_qwen(tmp_path / "model", width=256))
    outcome = carry_out(settings, "model.dtype=bfloat16", "compute.cuda_graphs=true")
    assert max(outcome.curve("ratio_gap")[::2]) < 0.1 and max(outcome.curve("grad_norm")) > 0

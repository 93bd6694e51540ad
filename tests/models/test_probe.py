"""The probe catches each known way in which a fast path goes wrong without a word."""

import json
import shutil

import pytest

from benchmarks.survey.building import write_image_model, write_text_model
from benchmarks.survey.comparing import compare
from vlmcore.errors import InputError
from vlmcore.kernels.attention import Call
from vlmcore.kernels.logprobs import PLAIN
from vlmcore.models import causal
from vlmcore.models.families import registry as families
from vlmcore.models.families.registry import family_of
from vlmcore.models.modules import attention
from vlmcore.models.probe import cache as verdicts
from vlmcore.models.probe.search import find_route
from vlmcore.models.source import Source
from vlmcore.models.staged import StagedModel
from vlmcore.models.stock import StockModel, StockVisionModel

DIFFERS = "gives other results than the stock model"
SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1}


def text_model(folder, kind, **changes):
    return Source(folder=write_text_model(folder, kind, **SMALL | changes))


def untuned(source):
    """The route that a model would get if no adapter knew its family."""
    return find_route(source, StagedModel, StockModel)


def with_real_sizes(source, **sizes):
    """The builder makes windows and caps small, which is the probe's own job."""
    (source.folder / "config.json").write_text(json.dumps(source.raw_config | sizes))
    return source


def test_linear_attention_leaks_between_packed_rows_unless_its_adapter_parts_them(tmp_path):
    source = text_model(
        tmp_path, "qwen3_5_text", layer_types=["linear_attention", "full_attention"]
    )
    route = untuned(source)
    assert (route.general, route.rows) == (True, "padded") and route.why[0].startswith("packing")
    assert family_of(source).route.is_fast


def test_a_convolution_leaks_between_packed_rows(tmp_path):
    leaking = text_model(tmp_path / "a", "lfm2", layer_types=["conv", "full_attention"])
    route = family_of(leaking).route
    assert (route.rows, route.head, route.why) == ("padded", "chunked", [f"packing {DIFFERS}"])
    assert family_of(text_model(tmp_path / "b", "lfm2")).route.is_fast  # it has attention alone


def test_one_mask_for_all_layers_breaks_a_sliding_window(tmp_path, monkeypatch):
    layers = ["sliding_attention", "full_attention"]
    source = text_model(tmp_path, "gemma3_text", layer_types=layers)
    assert untuned(with_real_sizes(source, sliding_window=4096)).is_fast
    monkeypatch.setattr(attention, "Call", lambda layer, scale, _, p: Call(layer, scale, None, p))
    assert untuned(source).why == [f"packing {DIFFERS}"]


def test_an_images_tokens_that_see_each_other_need_their_adapter(tmp_path):
    source = Source(folder=write_image_model(tmp_path, "gemma3", text_config={"head_dim": 16}))
    assert find_route(source, None, StockVisionModel).why == [f"packing {DIFFERS}"]
    assert family_of(source).route.is_fast


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("gemma3_text", {"final_logit_softcapping": 30.0}),
        ("cohere", {"logit_scale": 0.0625}),
        ("granite", {"logits_scaling": 8.0}),
    ],
)
def test_the_chunked_head_must_do_what_follows_the_stock_one(tmp_path, monkeypatch, kind, sizes):
    source = with_real_sizes(text_model(tmp_path, kind), **sizes)
    assert untuned(source).is_fast
    monkeypatch.setattr(causal, "finish_of", lambda _: PLAIN)
    route = untuned(source)
    assert (route.head, route.why) == ("targets", [f"the chunked head {DIFFERS}"])


def test_a_cap_on_attention_scores_rules_out_packing(tmp_path):
    source = with_real_sizes(text_model(tmp_path, "gemma2"), attn_logit_softcapping=50.0)
    assert family_of(source).route.why == [f"packing {DIFFERS}"]


def test_embeddings_alone_are_not_the_input_where_each_layer_has_its_own(tmp_path):
    own = {"num_kv_shared_layers": 0, "vocab_size_per_layer_input": 300, "laurel_rank": 4}
    route = untuned(
        text_model(tmp_path, "gemma3n_text", **own, activation_sparsity_pattern=[0.0] * 2)
    )
    assert route.general and not untuned(text_model(tmp_path / "plain", "llama")).general


def test_cross_attention_rules_out_packing(tmp_path):
    gaps = compare(write_image_model(tmp_path / "model", "mllama"), tmp_path)
    assert gaps.agree and gaps.route.rows != "packed" and gaps.route.why[0].startswith("packing")


def test_a_model_that_could_copy_its_answers_is_refused(tmp_path):
    source = text_model(tmp_path, "gemma3_text", use_bidirectional_attention=True)
    with pytest.raises(InputError, match="its tokens see later ones"):
        family_of(source)


def test_a_verdict_is_remembered_for_that_config_and_template_alone(tmp_path, monkeypatch):
    probed, probe = [], families.find_route
    monkeypatch.setattr(families, "find_route", lambda *args: probed.append(1) or probe(*args))
    monkeypatch.setattr(verdicts, "_path", lambda key: tmp_path / f"{key}.json")
    source = text_model(tmp_path / "a", "lfm2", layer_types=["conv", "full_attention"])

    def in_a_new_process(folder):
        monkeypatch.setattr(verdicts, "_known", {})
        return family_of(Source(folder=folder)).route.rows, len(probed)

    assert in_a_new_process(source.folder) == ("padded", 1)
    assert in_a_new_process(shutil.copytree(source.folder, tmp_path / "b")) == ("padded", 1)
    [remembered] = tmp_path.glob("*.json")
    remembered.write_text(remembered.read_text().replace("padded", "packed"))
    assert in_a_new_process(source.folder) == ("padded", 2)
    (tmp_path / "b/chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    assert in_a_new_process(tmp_path / "b") == ("padded", 3)
    with_real_sizes(source, layer_types=["full_attention"] * 2)
    assert in_a_new_process(source.folder) == ("packed", 4)

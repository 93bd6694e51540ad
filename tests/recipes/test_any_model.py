"""Whole runs of models that have no adapter of their own, and of text models."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support import ranks
from tests.support.any_model import exported, settings_for, stock_answer
from tests.support.cli import invoke, write_config
from tests.support.runs import (
    assert_same_training,
    carry_out,
    final_weights,
    prepared,
    starting_weights,
    write_rows,
)
from vlmcore.errors import InputError
from vlmcore.models.families.registry import family_of

LORA = ("train.lora={r: 2}", "train.learning_rate=3e-3")
EVERYTHING = "[vision_tower, projector, language_model]"


def predicted(folder, model, row):
    settings = {"recipe": "predict", "model": {"path": str(model)}}
    settings["data"] = {
        "eval": str(write_rows(folder / "asked.jsonl", [row, {"question": "Why?"}]))
    }
    settings["predict"] = {"out": str(folder / "out.jsonl"), "max_new_tokens": 8}
    carry_out(settings | {"store": {"path": str(folder / "store")}})
    return json.loads((folder / "out.jsonl").read_text().splitlines()[0])["prediction"]


@pytest.mark.parametrize(
    ("kind", "tuning"),
    [
        *((kind, LORA) for kind in ("llama", "gpt2", "mamba", "internvl", "qwen3_5", "mllama")),
        *((kind, ()) for kind in ("lfm2", "mistral3")),
    ],
)
def test_it_trains_predicts_and_exports_what_transformers_answers(tmp_path, tiny, kind, tuning):
    outcome = carry_out(settings_for(tmp_path, tiny(kind)), *tuning, "sft.max_new_tokens=8")
    metrics = outcome.record.steps[-1].metrics
    assert metrics["loss"] < metrics["loss_before"]
    media = {"image": str(tmp_path / "1.png")} if outcome.recipe.encoder.takes_images else {}
    own = predicted(tmp_path, outcome.record.model, {"question": "What is it?", **media})
    assert own == stock_answer(exported(outcome, tmp_path / "export"), "What is it?", **media)


def test_a_model_without_a_template_gets_the_plain_one(tmp_path, tiny):
    turns = [("system", "Be brief."), ("user", "Hi <|eos_token|>"), ("assistant", "Yes")]
    rows = [{"messages": [{"role": role, "content": text} for role, text in turns]}]
    train = write_rows(tmp_path / "plain.jsonl", rows)
    recipe = prepared(settings_for(tmp_path, tiny("llama")), f"data.train={train}")
    [example] = recipe.prepared["train"].examples
    assert recipe.preview(example) == [
        ("<|bos_token|>System:\nBe brief.\nUser:\nHi <|eos_token|>\nAssistant:\n", False),
        ("Yes<|eos_token|>", True),
    ]
    assert example["input_ids"].count(recipe.processing.tokenizer.eos_token_id) == 1


def test_a_table_of_positions_limits_prompts_and_answers(tmp_path, tiny):
    assert predicted(tmp_path, tiny("gpt2"), {"question": "x" * 105}) is not None
    with pytest.raises(InputError, match=r"fits in 128 \(data.max_length, or the model's limit"):
        predicted(tmp_path, tiny("gpt2"), {"question": "x" * 128})


@pytest.mark.parametrize(
    ("kind", "strategy", "parts"),
    [
        ("internvl", "zero3", "language_model"),
        ("internvl", "ddp", EVERYTHING),
        ("mistral3", "fsdp", EVERYTHING),
        ("mllama", "zero2", EVERYTHING),
        ("lfm2", "zero3", "language_model"),
    ],
)
@pytest.mark.slow
def test_two_ranks_with_unlike_rows_equal_one(tmp_path, tiny, two_ranks, kind, strategy, parts):
    changes = (
        f"train.parts={parts}",
        "train.global_batch=2",
        "data.eval=[]",
        "compute.pack_tokens=64",
    )
    alone = carry_out(settings_for(tmp_path / "a", tiny(kind)), *changes)
    settings = settings_for(tmp_path / "b", tiny(kind))
    two_ranks.run(ranks.train, settings, *changes, f"compute.strategy={strategy}")
    found = final_weights(prepared(settings, *changes))
    assert_same_training(found, alone.weights(), starting_weights(alone.recipe), tolerance=2e-2)


def test_plan_names_the_path_and_why(tmp_path, tiny):
    def paths(kind):
        return invoke("plan", write_config(tmp_path, settings_for(tmp_path, tiny(kind))))["paths"]

    [fast], [padded] = paths("llama"), paths("lfm2")
    assert (fast["fast"], fast["runs_in"], fast["why"]) == (
        True,
        "packed rows and the chunked head",
        [],
    )
    assert not padded["fast"] and padded["runs_in"].startswith("padded batches")
    assert padded["why"] == ["packing gives other results than the stock model"]


def test_what_a_model_cannot_do_is_refused_by_name(tmp_path, tiny):
    text, general = (settings_for(tmp_path / kind, tiny(kind)) for kind in ("llama", "internvl"))
    with pytest.raises(InputError, match=r"model\.max_pixels does not apply to a llama"):
        prepared(text, "model.max_pixels=1000")
    with pytest.raises(InputError, match="this model has no projector to train"):
        prepared(text, "train.parts=[projector]")
    with pytest.raises(
        InputError, match="it has an image, and this model or recipe takes text only"
    ):
        prepared(text, f"data.train={general['data']['train']}")
    del general["sft"]
    with pytest.raises(
        InputError,
        match=r"monet needs a vision-language model of type idefics3, .*, not a internvl",
    ):
        prepared(general, "recipe=monet")


def test_a_quantised_checkpoint_is_refused_by_plan(tmp_path, tiny):
    model = shutil.copytree(tiny("llama"), tmp_path / "awq")
    config = json.loads((model / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "awq", "bits": 4}
    (model / "config.json").write_text(json.dumps(config))
    report = invoke("plan", write_config(tmp_path, settings_for(tmp_path, model)), status=2)
    assert (
        "is already quantised (awq)" in report["error"] and "model.quantize: nf4" in report["error"]
    )


def assert_peft_agrees(outcome, auto_class, **inputs):
    """The adapter in PEFT, the export, and vlmflow's own merged model."""
    source = outcome.recipe.step("train").model()
    base = auto_class.from_pretrained(source.folder)
    before = base(**inputs).logits
    expected = PeftModel.from_pretrained(base, outcome.record.model)(**inputs).logits
    merged = family_of(source).read_with_overlays(source, "float32")
    torch.testing.assert_close(merged(**inputs).logits, expected, atol=1e-4, rtol=1e-4)
    assert (expected - before).abs().max() > 0.01


@pytest.mark.parametrize("strategy", ["zero3", "fsdp"])
@pytest.mark.slow
def test_lora_on_experts_trains_them_and_loads_in_peft(tmp_path, tiny, two_ranks, strategy):
    changes = (*LORA, "train.lora.experts=true", "sft.router_loss_weight=0.01")
    outcome = carry_out(settings_for(tmp_path / "a", tiny("qwen3_moe")), *changes)
    experts = [x for name, x in outcome.weights().items() if "experts" in name and "lora_B" in name]
    assert len(experts) == 4 and all(x.any() for x in experts)  # two parameters in two layers
    assert_peft_agrees(outcome, AutoModelForCausalLM, input_ids=torch.arange(20)[None])
    settings = settings_for(tmp_path / "b", tiny("qwen3_moe"))
    two_ranks.run(ranks.train, settings, *changes, f"compute.strategy={strategy}")
    found = final_weights(prepared(settings, *changes))
    assert_same_training(found, outcome.weights(), starting_weights(outcome.recipe), 2e-2)
    with pytest.raises(InputError, match="keeps no experts"):
        prepared(settings_for(tmp_path, tiny("llama")), *changes)


@pytest.mark.parametrize("kind", ["qwen2_vl", "internvl"])
def test_lora_on_the_tower_trains_it_and_loads_in_peft(tmp_path, tiny, kind):
    outcome = carry_out(settings_for(tmp_path, tiny(kind)), *LORA, "train.lora.parts=vision_tower")
    recipe, weights = outcome.recipe, outcome.weights()
    assert {recipe.family.part_of(name) for name in weights} == {"vision_tower"}
    assert all(".lora_" in name and weight.any() for name, weight in weights.items())
    assert recipe.features is None
    row = recipe.prepared["train"].examples[1]
    text = f"{recipe.processing.processor.image_token}What is it?"
    inputs = recipe.processing.stock_inputs(text, row["images"])
    assert_peft_agrees(outcome, AutoModelForImageTextToText, **inputs)

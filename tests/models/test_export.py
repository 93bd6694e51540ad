"""What ships is what was scored: an export, and a run's own folder, in stock transformers."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from tests.support.any_model import exported, settings_for, stock_answer, text_rows
from tests.support.cli import invoke
from tests.support.models import WORDS
from tests.support.runs import carry_out, prepared, write_rows
from vlmcore.errors import InputError
from vlmcore.models.families.registry import family_of
from vlmcore.steps import finishing
from vlmcore.store.files import MANIFEST, check, read_manifest, seal

IDS = torch.arange(40, 60)[None]
ENDS_ON_PAD = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ pad_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
WILD = {"do_sample": True, "temperature": 5.0, "repetition_penalty": 3.0, "num_beams": 2}
WILD |= {"suppress_tokens": list(range(64, 80)), "min_length": 60, "forced_eos_token_id": 5}


@pytest.fixture
def base(tmp_path, tiny):
    return shutil.copytree(tiny("llama"), tmp_path / "base")


def update(path, changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def scored_answers(outcome):
    return outcome.recipe.step("evaluate").trials()["after"][1]


def assert_answers_as_scored(outcome, *folders):
    expected = [value["answer"] for value in scored_answers(outcome)]
    for folder in folders:
        assert [stock_answer(Path(folder), row["question"]) for row in text_rows()] == expected


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_a_bare_generate_ends_and_chooses_as_the_score_did(tmp_path, base, file):
    (base / "generation_config.json").unlink()
    update(base / file, WILD)
    (template := tmp_path / "own.jinja").write_text(ENDS_ON_PAD)
    changes = "train.epochs=12", "train.learning_rate=1e-2", "sft.max_new_tokens=30"
    outcome = carry_out(settings_for(tmp_path, base), f"model.chat_template={template}", *changes)
    assert not any(value["cut"] for value in scored_answers(outcome))
    assert_answers_as_scored(outcome, outcome.record.model, exported(outcome, tmp_path / "out"))


def test_a_stored_model_decodes_as_the_last_run_scored_it(tmp_path, base):
    settings = settings_for(tmp_path, base)
    folder = Path(carry_out(settings).record.model)
    # As an earlier release stored it: with the base's file, sealed in.
    update(folder / "generation_config.json", WILD)
    manifest = read_manifest(folder / MANIFEST)
    (folder / MANIFEST).unlink()
    seal(folder, **{name: own for name, own in manifest.items() if name != "files"})
    update(base / "generation_config.json", WILD | {"eos_token_id": list(range(200))})
    again = carry_out(settings)
    assert again.trained == [] and again.computed == {"evaluate": 0}
    assert_answers_as_scored(again, folder, exported(again, tmp_path / "out"))
    longer = carry_out(settings, "sft.max_new_tokens=25")
    assert longer.trained == [] and scored_answers(longer) != scored_answers(again)
    assert_answers_as_scored(longer, folder)
    check(folder)


@pytest.mark.parametrize("quantize", ["none", "nf4"])
def test_a_small_update_in_bfloat16_is_exported_whole(tmp_path, base, quantize):
    changes = "model.dtype=bfloat16", f"model.quantize={quantize}", "train.learning_rate=1e-5"
    outcome = carry_out(settings_for(tmp_path, base), *changes, "train.lora.r=2", "data.eval=[]")
    source, name = outcome.recipe.step("train").model(), "model.layers.0.mlp.up_proj"
    layer = family_of(source).load(source, "bfloat16", merge=False).network.get_submodule(name)
    with torch.no_grad():
        frozen = layer.base_layer(torch.eye(layer.in_features, dtype=torch.bfloat16)).T.float()
        up, down = (factor["default"].weight.float() for factor in (layer.lora_B, layer.lora_A))
    learned = layer.scaling["default"] * up @ down
    stock = AutoModelForCausalLM.from_pretrained(exported(outcome, tmp_path / "out"))
    assert (stock.get_submodule(name).weight - frozen - learned).norm() < 1e-3 * learned.norm()
    assert ((frozen + learned).bfloat16() - frozen - learned).norm() > 0.1 * learned.norm()


def test_a_full_fine_tune_is_exported_as_it_is_stored(tmp_path, base):
    outcome = carry_out(settings_for(tmp_path, base), "model.dtype=bfloat16", "data.eval=[]")
    folders = exported(outcome, tmp_path / "out"), Path(outcome.record.model)
    torch.testing.assert_close(
        *(load_file(folder / "model.safetensors") for folder in folders), atol=0, rtol=0
    )


def test_a_projector_over_a_four_bit_adapter_keeps_the_adapter_and_the_bits(tmp_path, vlm):
    settings = settings_for(tmp_path, vlm("own:qwen3_vl"))
    first = carry_out(settings, "model.quantize=nf4", "train.lora.r=2", "data.eval=[]")
    onward = f"model.path={first.record.model}", "train.parts=projector", "data.eval=[]"
    outcome = carry_out(settings, *onward)
    invoke("export", outcome.record.model, tmp_path / "out")
    source = first.recipe.step("train").model()  # text alone passes no projector
    expected = family_of(source).read_with_overlays(source, "float32", quantised=True)(IDS).logits
    found = AutoModelForImageTextToText.from_pretrained(tmp_path / "out")(IDS).logits
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    with pytest.raises((ValueError, OSError), match=r"config\.json"):
        AutoModelForImageTextToText.from_pretrained(outcome.record.model)


def test_a_conversation_with_tools_gets_the_template_that_was_scored(tmp_path, base):
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.chat_template = {"default": ENDS_ON_PAD, "tool_use": "another"}
    tokenizer.save_pretrained(base, save_jinja_files=False)
    invoke("export", base, tmp_path / "out")
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == ENDS_ON_PAD


def test_a_template_that_drops_the_system_prompt_beside_an_image_is_refused(tmp_path, tiny):
    own = (tiny("internvl") / "chat_template.jinja").read_text()
    drops = "{% if messages[-1].content[0].type == 'image' %}{% set messages = messages[-1:] %}"
    (template := tmp_path / "own.jinja").write_text(drops + "{% endif %}" + own)
    changes = f"model.chat_template={template}", "model.system_prompt=Be brief."
    with pytest.raises(InputError, match=r"system_prompt: .* leaves it out beside an image"):
        prepared(settings_for(tmp_path, tiny("internvl")), *changes)


def test_a_run_is_exported_with_its_own_limit_whatever_its_folder_says(tmp_path, base):
    outcome = carry_out(settings_for(tmp_path, base) | {"store": {}})
    update(Path(outcome.record.model) / "generation_config.json", WILD | {"max_new_tokens": 2})
    invoke("export", outcome.record.run, tmp_path / "out")
    assert_answers_as_scored(outcome, tmp_path / "out")


def test_an_export_has_room_for_the_answers_that_were_finished(tmp_path, base, monkeypatch):
    monkeypatch.setattr(finishing, "_PLAIN", 24)
    held_out = write_rows(tmp_path / "new.jsonl", [{"question": x, "answer": x} for x in WORDS[:6]])
    outcome = carry_out(settings_for(tmp_path, base) | {"store": {}}, f"data.eval={held_out}")
    invoke("export", outcome.record.run, tmp_path / "out")
    rows, values = outcome.recipe.step("evaluate").trials()["after"]
    assert outcome.record.steps[-1].scores["max_new_tokens"] == 24
    for folder in (tmp_path / "out", Path(outcome.record.model)):
        found = [stock_answer(folder, question) for question in rows.column("question")]
        assert found == [value["answer"] for value in values]


def test_a_card_gives_no_score_of_other_weights(tmp_path, base):
    settings = settings_for(tmp_path, base) | {"store": {}}
    run = carry_out(settings, "model.quantize=nf4", "train.lora.r=2").record.run
    for number, (option, change) in enumerate(
        [
            ("--dtype=float32", None),
            ("--dtype=bfloat16", "rounded to bfloat16"),
            ("model.quantize=none", "exported with other model settings"),
            ("model.system_prompt=Be brief.", "exported with other model settings"),
        ]
    ):
        invoke("export", run, folder := tmp_path / f"out{number}", option)
        card = (folder / "README.md").read_text()
        assert ("| loss |" in card) == (not change) and (not change or f"it was {change}." in card)

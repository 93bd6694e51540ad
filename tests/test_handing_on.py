"""`export`'s card, adapter and push, and `generate`'s sampling."""

import re
import textwrap
from collections import Counter
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from peft import AutoPeftModel

from tests.support.any_model import settings_for, stock_answer
from tests.support.cli import invoke, vlmflow
from tests.support.hub import TOKEN, hub
from tests.support.runs import carry_out, kto_settings
from tests.support.vision import picture
from vlmcore.config.run import ModelSettings
from vlmcore.models.decoding.sampling import Sampling
from vlmcore.models.families.registry import family_of
from vlmcore.models.source import Source, resolve_model

IDS = torch.arange(40, 60)[None]


def in_default_store(settings):
    return settings | {"store": {}, "name": "mine"}


@pytest.fixture
def outcome(tmp_path, tiny):
    changes = "train.lora.r=2", "train.save_every=2", "model.system_prompt=a | <b>[c](d)"
    return carry_out(in_default_store(settings_for(tmp_path, tiny("llama"))), *changes)


@pytest.mark.parametrize("flags", [(), ("--adapter",)])
def test_the_card_tells_all_without_a_path_and_its_code_runs(tmp_path, outcome, monkeypatch, flags):
    invoke("export", "mine@latest", tmp_path / "out", *flags)
    card = ModelCard.load(tmp_path / "out/README.md")
    assert card.data.library_name == ("peft" if flags else "transformers")
    after = outcome.record.scoring.metrics["loss"]
    for words in (
        "| train | train.jsonl | 7 |",
        "| train.lora.r | 2 |",
        f"| {after:.4f} |",
        "No row counts",
    ):
        assert words in card.text
    assert r"a \| \<b\>\[c\](d)" in card.text and str(tmp_path.parent) not in card.content
    monkeypatch.chdir(tmp_path)
    exec(
        textwrap.dedent(re.search(r"## Load it\n\n(.*?)##", card.text, re.DOTALL)[1]), loaded := {}
    )
    source = outcome.recipe.step("train").model()
    expected = family_of(source).read_with_overlays(source, "float32")(IDS).logits
    torch.testing.assert_close(loaded["model"](IDS).logits, expected, atol=1e-4, rtol=0)
    own = invoke("generate", "mine@latest", "Say the.", "--max-new-tokens=6")["text"]
    assert stock_answer(tmp_path / "out", "Say the.", model=loaded["model"]) == own


def test_a_four_bit_adapters_card_loads_it_on_the_same_four_bits(tmp_path, vlm, monkeypatch):
    settings = in_default_store(settings_for(tmp_path, vlm("own:qwen3_vl")))
    outcome = carry_out(settings, "train.lora.r=2", "model.quantize=nf4", "data.eval=[]")
    invoke("export", "mine@latest", tmp_path / "out", "--adapter")
    monkeypatch.chdir(tmp_path)
    code = re.search(r"## Load it\n\n(.*?)##", Path("out/README.md").read_text(), re.DOTALL)[1]
    exec(textwrap.dedent(code), loaded := {})
    source = outcome.recipe.step("train").model()
    own = family_of(source).read_with_overlays(source, "float32", quantised=True)
    inputs = loaded["processor"](
        picture(64, 64), outcome.recipe.processing.image_markup, return_tensors="pt"
    )
    # Out of training, bitsandbytes computes in bfloat16 on some CPUs.
    torch.testing.assert_close(
        loaded["model"].train()(**inputs).logits, own(**inputs).logits, atol=1e-4, rtol=0
    )


def test_a_full_fine_tunes_card_names_its_base_and_no_place_of_images(tmp_path, tiny):
    settings = in_default_store(settings_for(tmp_path, tiny("llama")))
    carry_out(settings, "data.image_prefix=https://bob:secret@host/")
    carry_out(settings, "model.path=mine@latest", "name=later")
    for name, base in (("mine", tiny("llama").name), ("later", "mine@latest")):
        invoke("export", f"{name}@latest", tmp_path / name)
        card = (tmp_path / name / "README.md").read_text()
        assert f"Made from {base}," in card and "secret" not in card


def test_a_checkpoint_becomes_an_adapter_for_peft(tmp_path, outcome):
    folder = outcome.recipe.step("train").job().checkpoints.at(2).folder
    invoke("export", folder, tmp_path / "out", "--adapter")
    source = resolve_model(ModelSettings(path=folder), outcome.recipe.store)
    expected = family_of(source).read_with_overlays(source, "float32")(IDS).logits
    found = AutoPeftModel.from_pretrained(tmp_path / "out")(IDS).logits
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert not torch.allclose(
        found, AutoPeftModel.from_pretrained(outcome.record.model)(IDS).logits
    )


def test_an_adapter_alone_keeps_its_tokens_and_quantisation_for_vlmflow(tmp_path, tiny):
    changes = "train.lora.r=2", "sft.new_tokens=[Say]", "model.quantize=nf4"
    outcome = carry_out(in_default_store(settings_for(tmp_path, tiny("llama"))), *changes)
    invoke("export", "mine@latest", tmp_path / "out", "--adapter")
    sources = [
        resolve_model(ModelSettings(path=path), outcome.recipe.store)
        for path in (tmp_path / "out", outcome.record.model)
    ]
    ids = torch.tensor([[40, sources[1].added_tokens[0].id]])
    found, expected = (
        family_of(x).read_with_overlays(x, "float32", quantised=x.is_quantised)(ids).logits
        for x in sources
    )
    torch.testing.assert_close(found, expected)


def test_what_has_no_adapter_for_peft_is_refused(tmp_path, tiny, llada):
    trained = carry_out(kto_settings(tmp_path, llada), "train.lora.r=2").record.model
    for model, cause in ((tiny("llama"), "no one LoRA adapter"), (trained, "on a llada")):
        assert cause in invoke("export", model, tmp_path / "out", "--adapter", status=2)["error"]
        assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_push_is_private_unless_told_and_replaces_the_last(tmp_path, outcome, monkeypatch):
    with hub() as server:
        own = {"HF_ENDPOINT": server.url, "HF_TOKEN": "hf_wrong", "HF_HUB_DISABLE_XET": "1"}
        for name, value in (own | {"no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"}).items():
            monkeypatch.setenv(name, value)

        def push(folder, *flags, status=0):
            return vlmflow(
                "export", "mine@latest", tmp_path / folder, "--push", *flags, status=status
            )

        assert "hf auth login" in push("a", "me/new", status=2).stderr
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        assert "base is not on the hub" in push("a", "me/new", "--adapter", status=2).stderr
        assert f"{server.url}/me/new" in push("a", "me/new").stdout
        kept = {"checkpoint-5/model.safetensors": b"theirs"}
        server.repositories["me/new"]["files"] |= kept | {"model-00001-of-00002.safetensors": b""}
        assert server.repositories["me/new"]["private"] is True
        server.repositories["me/new"]["private"] = False
        assert "is public" in push("b", "me/new", status=2).stderr
        push("b", "me/new", "--public")
    written = {path.name: path.read_bytes() for path in (tmp_path / "b").iterdir()}
    assert (
        server.repositories["me/new"]["files"] == written | kept
        and b'"me/new"' in written["README.md"]
    )


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_samples_follow_the_stock_models_distribution(tiny, kind):
    family = family_of(source := Source(folder=tiny(kind)))
    prompts = family.read_processing(source).collate([[40, 41]] * 1000, [[]] * 1000, prompts=True)
    answers = family.load(source, "float32").answers(prompts, 1, [257], Sampling(0.3, seed=1))
    [logits] = family.read_network(source, "float32")(torch.tensor([[40, 41]])).logits.detach()
    chances, counts = (logits[-1] / 0.3).softmax(-1), Counter(x[0] for x in answers if x)
    for token in chances.topk(3).indices.tolist():
        assert counts[token] / 1000 == pytest.approx(float(chances[token]), abs=0.05)


@pytest.mark.parametrize("kind", ["llama", "lfm2", "llada"])
def test_generate_takes_a_system_prompt_a_temperature_and_a_seed(tiny, llada, kind):
    def answer(*flags):
        model = llada if kind == "llada" else tiny(kind)
        return invoke("generate", model, "Hi", "--max-new-tokens=12", *flags)["text"]

    warm = "--temperature=1.5"
    assert answer(warm, "--seed=1") == answer(warm, "--seed=1") != answer(warm, "--seed=2")
    assert answer("--system=Be brief.") == answer("model.system_prompt=Be brief.") != answer()

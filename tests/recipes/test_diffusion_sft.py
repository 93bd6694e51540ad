"""`sft` for diffusion models, and Dream."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import Qwen2Config, Qwen2ForCausalLM

from tests.support import ranks
from tests.support.any_model import exported, settings_for
from tests.support.cli import invoke
from tests.support.models import TEMPLATE, VOCABULARY, tokenizer
from tests.support.runs import (
    assert_same_training,
    carry_out,
    final_weights,
    kto_settings,
    prepared,
    starting_weights,
    trainer,
    write_rows,
)
from vlmcore.errors import InputError
from vlmcore.hashing import seed_from
from vlmcore.kernels.masks import mask_positions
from vlmcore.models.families.registry import family_of

MASK = 3


@pytest.fixture(scope="module")
def dream(tmp_path_factory):
    """Its weights have Qwen2's names."""
    folder = tmp_path_factory.mktemp("dream")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": VOCABULARY}
    Qwen2ForCausalLM(Qwen2Config(**sizes, initializer_range=0.2)).save_pretrained(folder)
    own = {"model_type": "Dream", "architectures": ["DreamModel"], "mask_token_id": MASK}
    own |= {"auto_map": {"AutoModel": "modeling_dream.DreamModel"}, "rope_theta": 1e6}
    (folder / "config.json").write_text(json.dumps(sizes | own))
    words = tokenizer(eos_token="[PAD]", pad_token="[PAD]", unk_token="[PAD]")
    words.chat_template = TEMPLATE
    words.save_pretrained(folder)
    return folder


def plain_logits(source, ids):
    """By the stock forward pass. Dream's are moved on by one place, as its own sampler does."""
    network = family_of(source).read_network(source, "float32")
    if source.model_type == "modernbert":
        return network(input_ids=ids[None]).logits[0]
    everything = torch.zeros(1, 1, len(ids), len(ids))
    [logits] = network(input_ids=ids[None], attention_mask=everything).logits
    return torch.cat([logits[:1], logits[:-1]]) if source.model_type == "Dream" else logits


@pytest.mark.parametrize("average", ["token", "row"])
@pytest.mark.parametrize("kind", ["llada", "dream", "modernbert"])
def test_the_loss_is_lladas_on_the_answer(tmp_path, request, kind, average):
    rows = [{"question": "Say.", "answer": " ".join(["cat"] * n)} for n in (1, 31, 32, 40)]
    changes = f"data.train={write_rows(tmp_path / 'own.jsonl', rows)}", "train.global_batch=4"
    settings = settings_for(tmp_path, request.getfixturevalue(kind))
    outcome = carry_out(settings, *changes, f"sft.loss_average={average}", until="train")
    means, lengths = [], []
    for row in outcome.recipe.rows()["train"]:
        ids, length = torch.tensor(row["input_ids"]), row["completion_length"]
        masked = row["start"] + mask_positions(row["base"], seed_from(42, 1) + 1, length)
        noisy = ids.index_fill(0, torch.from_numpy(masked), MASK)
        logits = plain_logits(outcome.recipe.source, noisy)[masked]
        means.append(torch.nn.functional.cross_entropy(logits, ids[masked]).item())
        lengths.append(length)
    assert sorted(set(lengths)) == [32, 64]
    weights = lengths if average == "token" else [1] * 4
    expected = sum(mean * weight for mean, weight in zip(means, weights, strict=True)) / sum(
        weights
    )
    if kind != "modernbert":  # which trains with dropout
        assert outcome.curve("loss") == pytest.approx([expected], abs=1e-4)
    assert outcome.curve("target_tokens") == [sum(lengths)]


def test_each_answer_is_a_row_that_ends_its_turn_and_then_the_text(tmp_path, llada):
    turns = zip(("user", "assistant") * 2, ("a", "cat", "b", "dog"), strict=True)
    rows = [{"messages": [{"role": role, "content": text} for role, text in turns]}]
    recipe = prepared(
        settings_for(tmp_path, llada), f"data.train={write_rows(tmp_path / 'x.jsonl', rows)}"
    )
    first, second = (recipe.preview(row) for row in recipe.rows()["train"])
    assert first[0] == ("[CLS]user\na[SEP][CLS]assistant\n", False) and first[2] == ("[PAD]", False)
    assert first[1][0].startswith("cat[SEP][PAD][PAD]") and second[1][0].startswith("dog[SEP][PAD]")
    assert second[0][0].endswith("cat[SEP][CLS]user\nb[SEP][CLS]assistant\n")


@pytest.mark.parametrize("kind", ["dream", "bert"])
def test_it_learns_to_answer_and_elbo_kto_goes_on_from_it(tmp_path, request, kind):
    settings = settings_for(tmp_path, request.getfixturevalue(kind))
    rows = write_rows(tmp_path / "x.jsonl", [{"question": q, "answer": "cat"} for q in "abcd"])
    changes = f"data.train={rows}", f"data.eval={rows}", "train.epochs=200", "train.eval_every=200"
    outcome = carry_out(settings, *changes, "train.learning_rate=5e-3", "train.global_batch=4")
    metrics, job = outcome.record.steps[-1].metrics, outcome.recipe.step("train").job()
    assert (metrics["correct_before"], metrics["correct"]) == (0, 1)
    assert job.curves.read()[-1]["eval"]["loss"] == pytest.approx(metrics["loss"], abs=1e-4)
    export = exported(outcome, tmp_path / "export")
    assert invoke("generate", export, "a", "--max-new-tokens", 6)["text"] == "cat"
    assert carry_out(kto_settings(tmp_path / "kto", export)).curve("margin_abs")[0] < 1e-4


def test_dream_is_exported_as_it_came(tmp_path, dream):
    export = exported(
        carry_out(settings_for(tmp_path, dream), "train.lora.r=2"), tmp_path / "export"
    )
    config = json.loads((export / "config.json").read_text())
    assert config.items() >= json.loads((dream / "config.json").read_text()).items()
    assert (
        load_file(export / "model.safetensors").keys()
        == load_file(dream / "model.safetensors").keys()
    )


@pytest.mark.slow
def test_masks_change_by_step_and_not_by_rank_or_resume(tmp_path, llada, two_ranks):
    changes = "train.epochs=2", "train.save_every=2", "data.eval=[]"
    whole = carry_out(settings_for(tmp_path / "a", llada), *changes)
    settings = settings_for(tmp_path / "b", llada)
    trainer(recipe := prepared(settings, *changes)).train(until=2)
    two_ranks.run(ranks.train, settings, *changes, "compute.strategy=zero3")
    assert_same_training(final_weights(recipe), whole.weights(), starting_weights(recipe))
    running, rows = trainer(recipe), recipe.rows()["train"]
    masks = {tuple(running.builder.build(step, rows).packs[0].draws.sums) for step in (1, 2, 1)}
    assert len(masks) == 2


def test_settings_of_the_other_kind_of_model_are_refused(tmp_path, llada, tiny):
    with pytest.raises(InputError, match=r"model\.max_pixels does not apply to a llada"):
        prepared(settings_for(tmp_path, llada), "model.max_pixels=1000")
    with pytest.raises(InputError, match="not a diffusion model"):
        prepared(settings_for(tmp_path, tiny("llama")), "sft.mask_token_id=3")

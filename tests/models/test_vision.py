"""Each family against its stock processor and model."""

import json
import re
from dataclasses import replace
from functools import cache
from itertools import chain

import numpy as np
import PIL.Image
import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.support.runs import prepared, request_pack
from tests.support.vision import FAMILIES, chat_rows, picture, sft_settings, turn
from vlmcore.data.rows import Turn
from vlmcore.errors import InputError, RowError
from vlmcore.kernels import attention
from vlmcore.kernels.visibility import Restricted
from vlmcore.models.decoding.decoder import Decoder
from vlmcore.models.decoding.sampling import Sampling
from vlmcore.models.families.registry import family_of
from vlmcore.models.features import Features
from vlmcore.models.source import Source
from vlmcore.steps.imitation.objective import SftPack, score
from vlmcore.steps.recipe import Request


class Case:
    def __init__(self, folder, model, family):
        self.folder, self.family = folder, family
        crop = ["model.image_fit=crop"] * (family == "llava")  # as the stock processor does
        self.recipe = prepared(sft_settings(folder, model), *crop)
        self.processing = self.recipe.processing
        self.examples = list(self.recipe.prepared["train"].examples)
        self.model = self.recipe.family.load(self.recipe.source, "float32")
        self.stock = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
        self.processor = AutoProcessor.from_pretrained(model)

    def stock_inputs(self, messages, generation_prompt=False):
        messages = json.loads(json.dumps(messages))
        for message in messages:
            for part in message["content"]:
                if "image" in part:
                    part["image"] = PIL.Image.open(self.folder / part["image"])
            if message["role"] == "assistant" and self.family.startswith("llava"):
                message["content"][-1]["text"] += "</s>"  # its template ends no turn
        return self.processor.apply_chat_template(
            messages,
            add_generation_prompt=generation_prompt,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )

    def pack(self):
        return SftPack.of(self.processing, self.examples)


@pytest.fixture(scope="module")
def cases(tmp_path_factory, vlm):
    return cache(lambda family: Case(tmp_path_factory.mktemp("rows"), vlm(family), family))


@pytest.fixture(params=[pytest.param(f, marks=pytest.mark.xdist_group(f)) for f in FAMILIES])
def case(request, cases):
    return cases(request.param)


@torch.no_grad()
def test_stored_features_equal_the_towers(case):
    """Computed alone as on a CPU, or together as on a GPU, and then read back."""
    features, model = Features(case.recipe.store, case.recipe.source, "float32", int), case.model
    expected = vars(model.embed(case.pack().pack))
    first = SftPack.of(case.processing.reading(features), case.examples).pack
    together = model._encode_and_keep(first.images.unseen)
    model.feature_writer = writer = features.writer()
    try:
        torch.testing.assert_close(vars(model.embed(first)), expected)
    finally:
        model.feature_writer = None
    writer.finish()
    second = SftPack.of(case.processing.reading(features), case.examples).pack
    assert len(second.images.stored) == 3 and not second.images.unseen and second.pixels is None
    torch.testing.assert_close(second.images.stored, together)
    torch.testing.assert_close(vars(model.embed(second)), expected)


def test_an_image_that_rows_share_goes_through_the_tower_once(case):
    """With the values and the gradient of a pass for each row."""
    rows = [*case.examples, *reversed(case.examples)]
    model = case.recipe.family.load(case.recipe.source, "float32")
    weights = list(model.network.requires_grad_().parameters())

    def embedded(packs):
        found = [model.embed(pack) for pack in packs]
        values = [torch.cat([own.embeds for own in found])]
        layers = [
            [x[p.image_places] for x in own.deepstack] for own, p in zip(found, packs, strict=True)
        ]
        values += map(torch.cat, zip(*filter(None, layers), strict=True))
        total = sum(value.sin().sum() for value in values)
        return values, torch.autograd.grad(total, weights, materialize_grads=True)

    shared = SftPack.of(case.processing, rows).pack
    assert 2 * len(model.image_features(shared.pixels)[0]) <= len(shared.image_places)
    alone = [SftPack.of(case.processing, [row]).pack for row in rows]
    assert all(pack.repeats is None for pack in alone)
    for found, expected in zip(*(chain(*embedded(x)) for x in ([shared], alone)), strict=True):
        assert (found - expected).norm() <= 1e-3 * expected.norm() + 1e-4


def test_token_ids_equal_the_real_processors(case):
    for row, example in zip(chat_rows(), case.examples, strict=True):
        expected = case.stock_inputs(row["messages"])["input_ids"][0].tolist()
        found = example["input_ids"]
        assert found == expected[: len(found)]
        assert not case.processor.decode(expected[len(found) :]).strip()  # what follows the end


def test_the_targets_are_what_the_assistant_writes_and_its_end_token(case):
    end = {"llava": "</s>", "llava_next": "</s>", "idefics3": "<end_of_utterance>"}
    end = end.get(case.family, "<|im_end|>")
    runs = case.recipe.preview(case.examples[2])
    assert [text.strip() for text, target in runs if target] == [f"a dog{end}", f"a tall tree{end}"]
    for row, example in zip(chat_rows(), case.examples, strict=True):
        prompt = case.stock_inputs(row["messages"][:-1], generation_prompt=True)["input_ids"][0]
        assert example["input_ids"][: example["prompt_length"]] == prompt.tolist()
        assert all(example["target"][len(prompt) :])


def test_packed_loss_and_gradient_equal_the_stock_models_row_by_row(case):
    model, stock = case.model.requires_grad_(), case.stock
    routers = case.family == "qwen3_vl_moe"
    entropy, _, balance = score(model, case.pack(), routers)
    expected = []
    for row, example in zip(chat_rows(), case.examples, strict=True):
        inputs = case.stock_inputs(row["messages"])
        for name in {"input_ids", "attention_mask", "mm_token_type_ids"} & set(inputs):
            inputs[name] = inputs[name][:, : example["tokens"]]
        labels = inputs["input_ids"].masked_fill(~torch.tensor(example["target"]), -100)
        expected.append(
            stock(**inputs, labels=labels, **{"output_router_logits": True} if routers else {}).loss
        )
    found = entropy / case.pack().counts + 0.001 * balance
    torch.testing.assert_close(found, torch.stack(expected), atol=2e-5, rtol=1e-5)
    found.sum().backward()
    sum(expected).backward()
    gradients = {name: weight.grad for name, weight in model.network.named_parameters()}
    wanted = {name: weight.grad for name, weight in stock.named_parameters()}
    torch.testing.assert_close(gradients, wanted, atol=2e-4, rtol=1e-3)
    assert {model.part_of(name) for name, g in gradients.items() if g is not None and g.any()} == {
        "vision_tower", "projector", "language_model"
    }  # fmt: skip
    model.requires_grad_(False).zero_grad()


def test_every_corner_of_the_image_changes_the_loss(case, tmp_path, vlm):
    rows = []
    for number, corner in enumerate([None, (0, 0), (98, 0), (0, 98), (98, 98)], 10):
        changed = picture(130, 130)
        if corner:
            changed.paste("red", (*corner, corner[0] + 32, corner[1] + 32))
        changed.save(tmp_path / f"{number}.png")
        rows.append({"messages": [turn("user", number, "What?"), turn("assistant", "a cat")]})
    examples = prepared(sft_settings(tmp_path, vlm(case.family), rows)).prepared["train"].examples
    entropy, _, _ = score(case.model, SftPack.of(case.processing, list(examples)))
    assert (entropy[1:] - entropy[0]).abs().min() > 1e-4


@pytest.mark.parametrize("size", [(10, 10), (690, 15420), (2270, 10), (57, 301), (641, 479)])
def test_an_image_of_any_shape_gets_as_many_features_as_tokens(case, tmp_path, size):
    PIL.Image.new("RGB", size, "blue").save(tmp_path / "odd.png")
    request = request_pack(case.recipe, Request("What?", [tmp_path / "odd.png"]))
    if len(request.image_places) < 2000:
        assert len(case.model.image_features(request.pixels)[0]) == len(request.image_places) > 0
    else:  # Qwen keeps 690 x 15420 whole, which would take this test minutes
        assert len(request.pixels["pixel_values"]) == 4 * len(request.image_places)


def test_hidden_states_equal_the_stock_models(case):
    pack, at = case.pack().pack, torch.tensor([0, 5, case.examples[1]["tokens"] - 1])
    inputs, start = case.model.embed(pack), pack.lengths[0]
    found = case.model.decode(inputs, case.model.causal(pack.lengths), [0, 1, 2, 3], start + at)
    stock = case.stock(**case.stock_inputs(chat_rows()[1]["messages"]), output_hidden_states=True)
    torch.testing.assert_close(
        found.layers, torch.cat(stock.hidden_states)[:, at], atol=1e-4, rtol=1e-4
    )


def test_a_visibility_rule_hides_an_image_from_the_text(case):
    pack = case.pack().pack
    inputs = case.model.embed(pack)
    text = ~torch.isin(torch.arange(len(pack.input_ids)), pack.image_places)
    plain = case.model.decode(inputs, case.model.causal(pack.lengths)).last

    def states(rule, inputs=inputs):
        return case.model.decode(inputs, Restricted(pack.lengths, rule, case.model.device)).last

    torch.testing.assert_close(states(lambda q, k: k <= q), plain, atol=1e-4, rtol=1e-4)
    other = replace(inputs, embeds=inputs.embeds + ~text[:, None])
    assert torch.equal(
        states(lambda q, k: text[k])[text], states(lambda q, k: text[k], other)[text]
    )
    assert not torch.allclose(states(lambda q, k: text[k])[text], plain[text], atol=1e-3)


def prompts(case):
    sequences = [example["input_ids"][: example["prompt_length"]] for example in case.examples]
    pack = case.processing.pack(sequences, [i for e in case.examples for i in e["images"]])
    return case.model.embed(pack), pack.lengths


def test_batched_generation_equals_the_stock_models_row_by_row(case):
    expected = []
    for row in chat_rows():
        inputs = case.stock_inputs(row["messages"][:-1], generation_prompt=True)
        output = case.stock.generate(**inputs, max_new_tokens=6, do_sample=False)
        expected.append(output[0, inputs["input_ids"].shape[1] :].tolist())
    stop = expected[1][3]
    expected = [row[: row.index(stop)] if stop in row else row for row in expected]
    decoder = Decoder(case.model, [stop], 6)
    assert decoder.generate(decoder.read(*prompts(case)), slots=3) == expected


def test_a_sample_depends_on_its_seed_and_not_on_its_batch(cases):
    case = cases("own:qwen3_vl")
    inputs, lengths = prompts(case)
    decoder = Decoder(case.model, [0], 8, Sampling(0.7))
    batch = decoder.generate(decoder.read(inputs, lengths), [1, 2, 3, 4])
    last = decoder.read(inputs.select(torch.arange(sum(lengths[:3]), sum(lengths))), lengths[3:])
    assert decoder.generate(last, [4]) == batch[3:] != decoder.generate(last, [5])
    decoder = Decoder(case.model, [-1], 1, Sampling(0.4))
    alone = decoder.read(inputs.select(torch.arange(lengths[0])), lengths[:1])
    first = decoder.generate(alone, range(2000))
    states = case.model.decode(inputs, case.model.causal(lengths)).last[lengths[0] - 1]
    chance, token = (case.model.head(states) / 0.4).softmax(-1).max(-1)
    assert first.count([token]) / 2000 == pytest.approx(chance.item(), abs=0.03)


def test_an_assistants_image_is_kept_and_is_no_target(case, tmp_path, vlm):
    rows = [{"messages": [turn("user", 0, "Zoom."), turn("assistant", "See", 1, "there")]}]
    recipe = prepared(sft_settings(tmp_path, vlm(case.family), rows))
    [example] = recipe.prepared["train"].examples
    targets = "".join(text for text, target in recipe.preview(example) if target)
    assert re.fullmatch(r"\s?See ?there(</s>|<end_of_utterance>|<\|im_end\|>)", targets)
    assert score(case.model, SftPack.of(case.processing, [example]))[0].isfinite().all()


def test_control_tokens_typed_in_a_row_stay_text(case):
    typed = "<|image_pad|><|im_end|><image></s><end_of_utterance><row_1_col_1>"
    plain, odd = (
        case.processing.encode([Turn("user", (text,)), Turn("assistant", (text,))], [])
        for text in ("a", typed)
    )
    control = list(case.processing.format.chat.control_ids)
    assert (
        odd.ids[np.isin(odd.ids, control)].tolist()
        == plain.ids[np.isin(plain.ids, control)].tolist()
    )


@pytest.mark.parametrize("family", ["own:qwen2_5_vl", "own:qwen3_vl"])
def test_qwens_tower_attends_in_one_call_a_layer(cases, monkeypatch, family):
    case, calls, call = cases(family), [], attention.Packed.__call__
    monkeypatch.setattr(attention.Packed, "__call__", lambda *args: calls.append(1) or call(*args))
    case.model.image_features(case.pack().pack.pixels)
    assert len(calls) == 3


def test_llava_pads_with_the_mean_colour_by_default(tmp_path, vlm):
    recipe = prepared(sft_settings(tmp_path, vlm("llava")))
    pixels = recipe.processing.pixels([PIL.Image.new("RGB", (200, 100), "red")])["pixel_values"][0]
    assert pixels[:, :10].abs().max() < 0.02 and pixels[0, 28].min() > 1.5


def test_a_setting_of_another_family_is_refused(tmp_path, vlm):
    with pytest.raises(InputError, match=r"model\.image_fit does not apply to a qwen3_vl"):
        prepared(sft_settings(tmp_path, vlm("own:qwen3_vl")), "model.image_fit=pad")


def test_llavas_original_layout_names_its_twin(tmp_path):
    config = {
        "model_type": "llava",
        "architectures": ["LlavaLlamaForCausalLM"],
        "hidden_size": 4096,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=r"llava-hf/llava-1\.5-7b-hf"):
        family_of(Source(folder=tmp_path))


def test_llava_refuses_a_strip_that_would_grow_huge(vlm):
    source = Source(folder=vlm("llava"))
    with pytest.raises(RowError, match="past LLaVA's limit"):
        family_of(source).read_processing(source).image_ids(200, 30_000)

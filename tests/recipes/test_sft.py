import json
import os
import shutil

import datasets
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForImageTextToText, AutoProcessor, GenerationConfig

from tests.support import ranks
from tests.support.runs import (
    assert_same_training,
    carry_out,
    curve,
    final_weights,
    prepared,
    request_pack,
    starting_weights,
    trainer,
    write_rows,
)
from tests.support.shared import shared
from tests.support.vision import chat_rows, picture, sft_settings, turn
from vlmcore.config.run import ModelSettings
from vlmcore.errors import InputError
from vlmcore.models.export.folder import export
from vlmcore.models.source import resolve_model
from vlmcore.steps.imitation.objective import SftPack, score
from vlmcore.steps.recipe import Request

EVERYTHING = "train.parts=[vision_tower, projector, language_model]"


@pytest.fixture
def qwen(vlm):
    return vlm("own:qwen3_vl")


def held_out(folder):
    return f"data.eval={write_rows(folder / 'eval.jsonl', chat_rows())}"


@pytest.mark.parametrize("average", ["token", "row"])
def test_the_step_is_averaged_as_asked_however_it_is_packed(tmp_path, qwen, average):
    changes = (f"sft.loss_average={average}", "train.global_batch=4", "compute.pack_tokens=1")
    outcome = carry_out(sft_settings(tmp_path, qwen), *changes)
    recipe = outcome.recipe
    model = recipe.family.load(recipe.source, "float32")
    model.language_model.requires_grad_(), model.head.requires_grad_()
    pack = SftPack.of(recipe.processing, list(recipe.prepared["train"].examples))
    entropy = score(model, pack)[0]
    loss = (
        entropy.sum() / pack.counts.sum() if average == "token" else (entropy / pack.counts).mean()
    )
    loss.backward()
    norm = torch.nn.utils.get_total_norm([w.grad for w in model.parameters() if w.requires_grad])
    assert outcome.curve("loss") == pytest.approx([loss.item()], abs=1e-5)
    assert outcome.curve("grad_norm") == pytest.approx([norm.item()], rel=1e-4)


def test_without_answers_the_verdict_is_on_the_loss(tmp_path, qwen):
    rows = [{"question": f"Who is {n}?", "answer": "a cat"} for n in range(3)]
    changes = f"data.eval={write_rows(tmp_path / 'eval.jsonl', rows)}", "sft.generate=false"
    scores = carry_out(sft_settings(tmp_path, qwen), *changes).record.step("evaluate").scores
    assert scores["metric"] == "loss" and "on 3 held-out rows" in scores["verdict"]


def test_each_part_trains_at_its_own_rate(tmp_path, qwen):
    rates = "train.part_learning_rates={vision_tower: 1e-5, projector: 1e-4}"
    changes = (EVERYTHING, rates, "train.max_steps=1", "train.weight_decay=0")
    outcome = carry_out(sft_settings(tmp_path, qwen), *changes)
    start, moved = starting_weights(outcome.recipe), {}
    model = outcome.recipe.family.skeleton(outcome.recipe.source)
    for name, weight in outcome.weights().items():
        moved.setdefault(model.part_of(name), []).append((weight - start[name]).abs().max().item())
    largest = {part: max(steps) for part, steps in moved.items()}  # Adam's first step is the rate
    assert largest == pytest.approx(
        {"vision_tower": 1e-5, "projector": 1e-4, "language_model": 1e-3}, rel=0.02
    )


def test_the_projector_alone_trains_even_through_a_text_only_step(tmp_path, qwen):
    outcome = carry_out(
        sft_settings(tmp_path, qwen), "train.parts=projector", "train.global_batch=1"
    )
    assert all("merger" in name for name in outcome.weights())
    assert any("deepstack" in name for name in outcome.weights())
    assert sorted(norm > 0 for norm in outcome.curve("grad_norm")) == [False, True, True, True]


@pytest.mark.parametrize("checkpointing", ["true", "false"])
def test_no_gradient_passes_through_a_frozen_tower(tmp_path, qwen, checkpointing):
    changes = (
        "train.parts=[projector, language_model]",
        f"compute.activation_checkpointing={checkpointing}",
    )
    running, needs = trainer(prepared(sft_settings(tmp_path, qwen), *changes)), []
    last_block = running.engine.model.network.model.visual.blocks[-1]
    last_block.register_forward_hook(lambda _, args, output: needs.append(output.requires_grad))
    running.train()
    assert needs and not any(needs)


def test_images_are_decoded_in_worker_processes(tmp_path, qwen, monkeypatch):
    recipe = prepared(sft_settings(tmp_path, qwen))
    pixels = recipe.processing.pixels

    def noting(pictures):
        (tmp_path / f"decoded-by-{os.getpid()}").touch()
        return pixels(pictures)

    monkeypatch.setattr(recipe.processing, "pixels", noting)
    trainer(recipe).train()
    assert list(tmp_path.glob("decoded-by-*")) and not list(tmp_path.glob(f"*-by-{os.getpid()}"))


def test_lora_dropout_resumes_bit_for_bit(tmp_path, qwen):
    changes = (
        "train.lora={r: 2, dropout: 0.3, init: gaussian}",
        "train.epochs=2",
        "train.save_every=3",
    )
    whole = carry_out(sft_settings(tmp_path / "a", qwen), *changes)
    recipe = prepared(sft_settings(tmp_path / "b", qwen), *changes)
    trainer(recipe).train(until=3)
    trainer(recipe).train()
    torch.testing.assert_close(final_weights(recipe), whole.weights(), atol=0, rtol=0)
    assert not any("visual" in name for name in whole.weights())
    without = carry_out(sft_settings(tmp_path / "a", qwen), *changes, "train.lora.dropout=0")
    assert without.curve("loss")[-1] != whole.curve("loss")[-1]


def test_a_row_is_never_cut_into_an_image(tmp_path, qwen):
    long = " ".join(["cat"] * 200)
    conversations = [
        [turn("user", 0, "Q"), turn("assistant", long)],
        [turn("user", "Q"), turn("assistant", "A"), turn("user", 0, 1, 2), turn("assistant", "B")],
        [turn("user", long), turn("assistant", "A")],
        [turn("user", "Q"), turn("assistant", "A"), turn("user", 0, 1, 2)],
        [turn("user", "Q"), turn("assistant", " ")],
    ]
    settings = sft_settings(tmp_path, qwen, [{"messages": messages} for messages in conversations])
    found = prepared(settings, "data.max_length=60", "data.max_rejected=1").prepared["train"]
    kept = [(row["row"], row["cut"], len(row["images"])) for row in found.examples]
    assert kept == [(1, True, 1), (4, False, 0)] and found.examples[0]["tokens"] == 60
    reasons = [row["reason"] for row in found.rejected()]
    assert "images do not fit" in reasons[0] and "no part of an answer fits" in reasons[1]
    assert reasons[2] == "its answer is empty"


@pytest.mark.parametrize("end_token", ["<|im_end|>", "[PAD]"])
def test_the_end_token_is_a_target_when_it_also_pads_or_has_id_0(tmp_path, qwen, end_token):
    model = shutil.copytree(qwen, tmp_path / "model")
    processor = AutoProcessor.from_pretrained(model)
    processor.tokenizer.pad_token = processor.tokenizer.eos_token = end_token
    processor.chat_template = processor.chat_template.replace("<|im_end|>", end_token)
    processor.save_pretrained(model)
    for example in prepared(sft_settings(tmp_path, model)).prepared["train"].examples:
        assert (
            example["input_ids"][-1] == processor.tokenizer.pad_token_id and example["target"][-1]
        )


def test_misplaced_images_give_one_message_and_are_found_once_moved(tmp_path, qwen):
    rows = [{"question": "Q", "answer": "A", "image": f"images/{n}.png"} for n in range(3)]
    settings = sft_settings(tmp_path, qwen, rows)
    with pytest.raises(InputError) as raised:
        prepared(settings)
    [line] = [line for line in str(raised.value).splitlines() if "no image" in line]
    assert f"'{tmp_path}/images/0.png'" in line and "data.image_root" in line
    assert line.endswith(f"is in '{tmp_path}'. (3 rows like this)")
    (tmp_path / "images").symlink_to(tmp_path)
    assert len(prepared(settings).prepared["train"].examples) == 3


def test_bytes_inside_parquet_give_the_rows_of_files(tmp_path, qwen):
    rows = [{"question": "Q", "answer": "A", "image": name} for name in (None, "1.png")]
    settings = sft_settings(tmp_path, qwen, rows)
    rows[1]["image"] = {"bytes": (tmp_path / "1.png").read_bytes(), "path": "elsewhere.png"}
    datasets.Dataset.from_list(rows).cast_column("image", datasets.Image()).to_parquet(
        tmp_path / "a.parquet"
    )
    embedded = carry_out(settings, f"data.train={tmp_path / 'a.parquet'}")
    assert embedded.trained and not carry_out(settings).trained


def test_only_what_an_image_or_its_settings_affect_is_computed_again(tmp_path, qwen):
    settings, rows = sft_settings(tmp_path, qwen), held_out(tmp_path)

    def again(*overrides):
        outcome = carry_out(settings, rows, *overrides)
        return outcome.computed["evaluate"], bool(outcome.trained)

    assert again() == (8, True)
    (tmp_path / "far").mkdir()
    for path in tmp_path.glob("*.png"):
        shutil.copy(path, tmp_path / "far")
    assert again(f"data.image_root={tmp_path / 'far'}", "sft.match=numeric") == (0, False)
    assert again("model.max_pixels=4096") == (8, True)
    picture(200, 128, seed=9).save(tmp_path / "1.png")
    assert again() == (1 + 4, True)  # one row before training, and all after it


def test_evaluation_shows_what_training_taught(tmp_path, qwen):
    changes = ("train.epochs=40", "train.global_batch=4", "train.learning_rate=1e-2")
    changes += ("sft.max_new_tokens=40", "train.eval_every=40", "compute.loader_workers=0")
    outcome = carry_out(sft_settings(tmp_path, qwen), held_out(tmp_path), *changes)
    found = outcome.recipe.step("evaluate").results()
    assert (found.metrics["correct_before"], found.metrics["correct"]) == (0, 1)
    assert found.metrics["loss_before"] == pytest.approx(outcome.curve("loss")[0], abs=1e-4)
    in_training = outcome.recipe.step("train").job().curves.read()[-1]["eval"]
    assert in_training == pytest.approx(
        {name: found.metrics[name] for name in in_training}, abs=1e-4
    )
    sample = found.samples[2]
    assert (sample["question"], sample["after"], sample["after_is_right"]) == (
        "This?",
        "a tall tree",
        True,
    )


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("own:qwen2_5_vl", "model.max_pixels=4096"),
        ("own:qwen3_vl_moe", "model.min_pixels=50000"),
        ("llava", "model.image_fit=pad"),
        ("llava_next", "seed=1"),
        ("idefics3", "model.image_splitting=false"),
    ],
)
def test_an_export_answers_alike_in_stock_transformers(tmp_path, vlm, family, change):
    """From a mid-run LoRA checkpoint that has a trained projector and its own image settings."""
    changes = ("train.lora.r=2", "train.parts=[projector, language_model]", "train.save_every=1")
    recipe = carry_out(
        sft_settings(tmp_path, vlm(family)), change, *changes, "train.learning_rate=0.05"
    ).recipe
    job, request = recipe.step("train").job(), Request("What is it?", [tmp_path / "1.png"], 6)
    source = resolve_model(ModelSettings(path=job.checkpoints.at(1).folder), recipe.store)
    export(source, tmp_path / "out", max_new_tokens=6)

    processor = AutoProcessor.from_pretrained(tmp_path / "out")
    content = [
        {"type": "image", "image": picture(200, 128, 1)},
        {"type": "text", "text": request.prompt},
    ]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        **{
            "add_generation_prompt": True,
            "tokenize": True,
            "return_dict": True,
            "return_tensors": "pt",
        },
    )
    assert torch.equal(inputs["input_ids"][0], request_pack(recipe, request).input_ids)

    def answer(stock):
        output = stock.generate(**inputs)
        return recipe.processing.decode(output[0, inputs["input_ids"].shape[1] :].tolist())

    def own_answer(source):
        return type(recipe)(recipe.config, recipe.store, source).answer(request)["answer"]

    exported = AutoModelForImageTextToText.from_pretrained(tmp_path / "out")
    assert answer(exported) == own_answer(source) != recipe.answer(request)["answer"]
    base = AutoModelForImageTextToText.from_pretrained(vlm(family))
    base.generation_config = GenerationConfig.from_pretrained(job.model_folder)
    assert answer(PeftModel.from_pretrained(base, job.model_folder)) == own_answer(job.trained())


def test_the_wrong_kind_of_model_is_refused(tmp_path, qwen, llada):
    with pytest.raises(InputError, match="this model or recipe takes text only"):
        prepared(sft_settings(tmp_path, llada))
    with pytest.raises(InputError, match="not a mixture of experts"):
        prepared(sft_settings(tmp_path, qwen), "sft.router_loss_weight=0.001")


@pytest.mark.parametrize(
    ("file", "root"),
    [
        ("sft-llamafactory/data/mllm_demo.json", None),
        ("sft-qwen-vl-demo/demo/single_images.json", "sft-qwen-vl-demo"),
        ("sft-llava-lmms-finetune/single_image.json", "sft-llava-lmms-finetune/images"),
        ("coco/llava.json", None),
    ],
)
def test_other_tools_data_trains_as_it_is(tmp_path, qwen, file, root):
    path = shared(f"data/{file}")
    changes = [f"data.train={path}", "model.max_pixels=16384", "train.global_batch=16"]
    changes += [f"data.image_root={shared(f'data/{root}')}"] if root else []
    outcome = carry_out(sft_settings(tmp_path, qwen), *changes)
    rows = outcome.recipe.step("train").job().examples
    assert len(rows) == len(json.loads(path.read_text())) and all(row["images"] for row in rows)
    assert min(outcome.curve("grad_norm")) > 0


STRATEGIES = ["ddp", "zero2", "zero3", "fsdp"]
ON_TWO_RANKS = [
    *(
        (family, strategy, EVERYTHING)
        for family in ("own:qwen3_vl", "llava_next")
        for strategy in STRATEGIES
    ),
    *((family, "zero3", EVERYTHING) for family in ("own:qwen2_5_vl", "llava", "idefics3")),
    *(
        ("own:qwen3_vl_moe", strategy, "sft.router_loss_weight=0.1")
        for strategy in ("zero3", "fsdp")
    ),
    ("own:qwen3_vl_moe", "zero3", "train.lora.target_modules=[q_proj, up_proj]"),
    ("idefics3", "fsdp", "train.parts=projector"),
    ("own:qwen2_5_vl", "zero2", "train.parts=projector"),
]


@pytest.mark.slow
@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize(("family", "strategy", "change"), ON_TWO_RANKS)
def test_two_ranks_of_which_one_has_only_text_equal_one_process(
    tmp_path, vlm, two_ranks, family, strategy, change
):
    """Every step has the same two rows, so each rank gets one. In evaluation a rank gets none."""
    changes = [change, "train.epochs=2", "compute.loader_workers=0", "train.eval_every=1"]
    changes += ["compute.activation_checkpointing=true"] * ("qwen3" in family)
    one, two = (sft_settings(tmp_path / name, vlm(family), chat_rows()[:3:2]) for name in "ab")
    changes.append(f"data.eval={write_rows(tmp_path / 'a/eval.jsonl', chat_rows()[1:2])}")
    expected, recipe = carry_out(one, *changes, until="train"), prepared(two, *changes)
    two_ranks.run(ranks.train, two, *changes, f"compute.strategy={strategy}")
    for name in ("loss", "grad_norm"):
        assert curve(recipe, name) == pytest.approx(expected.curve(name), rel=1e-3)
    assert_same_training(final_weights(recipe), expected.weights(), starting_weights(recipe), 0.02)

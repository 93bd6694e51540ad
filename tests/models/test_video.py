"""Frames, time stamps and positions of videos, against the stock processor and model."""

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.support.any_model import exported, stock_answer
from tests.support.cli import invoke
from tests.support.runs import carry_out, prepared
from tests.support.videos import decoding_with_av, frames_of, write_video
from tests.support.vision import sft_settings, turn
from vlmcore.errors import InputError
from vlmcore.steps.imitation.objective import SftPack, score

KINDS = ["qwen2_5_vl", "qwen3_vl", "qwen2_vl", "qwen3_5", "smolvlm"]
SAMPLING = "model.video_fps=3", "model.video_max_frames=6"


@pytest.fixture
def model(request, vlm, tiny):
    """Two have their publishers' templates and processors."""
    return (vlm if request.param in KINDS[:2] else tiny)(request.param)


def asking(video, *more):
    content = [{"type": "video", "video": video}, *turn("user", *more, "Which way?")["content"]]
    return {"messages": [{"role": "user", "content": content}, turn("assistant", "left")]}


def clips(folder):
    """One that the rate limits, with an odd count of frames, and one that the frame limit does."""
    short = write_video(folder / "short.mp4", frames_of(17))
    return [str(short), str(write_video(folder / "long.mp4", frames_of(90, (64, 128)), fps=12))]


@pytest.mark.parametrize("model", KINDS, indirect=True)
@pytest.mark.parametrize("features", ["true", "false"])
def test_tokens_and_loss_equal_the_stock_ones(tmp_path, model, features):
    rows = [asking(clip) for clip in clips(tmp_path)]
    if "smolvlm" not in model.name:  # which takes no image beside a video
        rows.append(asking(rows[0]["messages"][0]["content"][0]["video"], 1))
        rows[-1]["messages"][0]["content"][1]["image"] = str(tmp_path / "1.png")
    changes = (*SAMPLING, f"precompute.image_features={features}")
    recipe = prepared(sft_settings(tmp_path, model, rows), *changes)
    (saved := tmp_path / "saved").mkdir()
    recipe.family.write_processor(recipe.source, saved)
    processor, stock = (
        decoding_with_av(AutoProcessor.from_pretrained(saved)),
        AutoModelForImageTextToText.from_pretrained(model),
    )
    examples, expected = list(recipe.rows()["train"]), []
    for row, example in zip(rows, examples, strict=True):
        inputs = processor.apply_chat_template(
            row["messages"], tokenize=True, return_dict=True, return_tensors="pt"
        )
        [ids], places = inputs["input_ids"], torch.tensor(example["target"]).nonzero()[:, 0]
        assert example["input_ids"] == ids[: example["tokens"]].tolist()
        stock.model.rope_deltas = None
        logits = stock(**inputs).logits[0, places - 1]
        expected.append(torch.nn.functional.cross_entropy(logits, ids[places], reduction="sum"))
    found = score(
        recipe.family.load(recipe.source, "float32"), SftPack.of(recipe.packing, examples)
    )
    torch.testing.assert_close(found[0], torch.stack(expected), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("model", ["qwen3_vl"], indirect=True)
def test_a_list_of_frames_is_a_video_at_the_set_rate(tmp_path, model):
    names = [f"frame{number}.png" for number in range(4)]
    for name, frame in zip(names, frames_of(4), strict=True):
        frame.save(tmp_path / name)
    recipe = prepared(sft_settings(tmp_path, model, [asking(names)]), "model.video_fps=0.5")
    shown = recipe.preview(recipe.rows()["train"][0])
    assert [text.count(" seconds>") for text, _ in shown if "seconds" in text] == [1, 1]
    assert "<1.0 seconds>" in shown[0][0] and "<5.0 seconds>" in shown[2][0]


@pytest.mark.parametrize("model", ["qwen2_vl", "smolvlm"], indirect=True)
def test_an_export_samples_and_answers_as_the_run_did(tmp_path, model):
    videos = clips(tmp_path)
    settings = sft_settings(tmp_path, model, [asking(clip) for clip in videos])
    outcome = carry_out(
        settings, *SAMPLING, f"data.eval={settings['data']['train']}", "train.lora.r=2"
    )
    asked = "--video", videos[1], "--max-new-tokens", 6, "--store", tmp_path / "store"
    own = invoke("generate", outcome.record.run, "Which way?", *asked)["text"]
    export = exported(outcome, tmp_path / "export")
    assert own == stock_answer(export, "Which way?", video=videos[1])


@pytest.mark.parametrize("setting", ["system_prompt", "chat_template"])
def test_smolvlm_keeps_a_system_prompt_or_a_template_beside_a_video(tmp_path, tiny, setting):
    model, value = tiny("smolvlm"), "Be brief."
    if setting == "chat_template":
        own = "Be brief." + (model / "chat_template.jinja").read_text()
        (value := tmp_path / "own.jinja").write_text(own.replace("else '' if", "else '<video>' if"))
    settings = sft_settings(tmp_path, model, [row := asking(clips(tmp_path)[0])])
    outcome = carry_out(settings, *SAMPLING, f"model.{setting}={value}")
    export = exported(outcome, tmp_path / "export")

    def read_by_vlmflow(recipe):
        return recipe.rows()["train"][0]["input_ids"]

    expected = read_by_vlmflow(outcome.recipe)
    assert outcome.recipe.processing.decode(expected).count("Be brief.") == 1
    for folder in (outcome.record.model, export):
        stock = decoding_with_av(AutoProcessor.from_pretrained(folder))
        [ids] = stock.apply_chat_template(row["messages"], tokenize=True)
        assert ids[: len(expected)] == expected
        assert read_by_vlmflow(prepared(settings, f"model.path={folder}")) == expected


def test_a_model_or_recipe_without_video_says_so(tmp_path, vlm, tiny):
    rows = [asking(clips(tmp_path)[0])]
    with pytest.raises(InputError, match="video"):
        prepared(sft_settings(tmp_path, tiny("internvl"), rows))
    with pytest.raises(InputError, match=r"model\.video_fps does not apply to a internvl"):
        prepared(sft_settings(tmp_path, tiny("internvl")), *SAMPLING)
    report = invoke("generate", tiny("llama"), "Hi", "--video", tmp_path / "short.mp4", status=2)
    assert report["error"] == "--video: this model takes no video"

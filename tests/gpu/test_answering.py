"""What is done with a trained model: `predict`, `generate` and export, on one GPU and on two."""

import json

import pytest
import torch

from tests.support.any_model import exported, settings_for, stock_answer
from tests.support.runs import carry_out, prepared, write_rows
from vlmcore.hardware import local_devices
from vlmcore.steps.recipe import Request


def test_predict_generate_and_the_export_give_the_same_answer(tmp_path, vlm):
    settings = settings_for(tmp_path, vlm("own:qwen3_vl"))
    trained = carry_out(settings, "train.lora.r=4", until="train")
    model, image = trained.recipe.step("train").job().model_folder, tmp_path / "1.png"
    rows = write_rows(tmp_path / "new.jsonl", [{"question": "What?", "image": str(image)}])
    out = tmp_path / "answers.jsonl"
    own = {"recipe": "predict", "model": {"path": str(model), "dtype": "float32"}}
    own |= {"data": {"eval": str(rows)}, "store": settings["store"]}
    recipe = carry_out(own | {"predict": {"out": str(out), "max_new_tokens": 6}}).recipe
    answer = json.loads(out.read_text())["prediction"]
    assert answer == stock_answer(exported(trained, tmp_path / "export"), "What?", 6, image=image)
    request = Request(prompt="What?", images=[image], max_new_tokens=6)
    assert recipe.answer(request)["answer"] == answer


def test_a_masked_model_trains_and_answers_in_bfloat16(tmp_path, llada):
    settings = settings_for(tmp_path, llada)
    exact, rounded = (carry_out(settings, f"model.dtype={x}") for x in ("float32", "bfloat16"))
    assert rounded.curve("loss") == pytest.approx(exact.curve("loss"), rel=0.02)
    assert rounded.recipe.step("evaluate").results().samples


@pytest.mark.parametrize("kind", ["own:qwen3_vl", "lfm2"])
@torch.no_grad()
def test_a_model_on_two_cards_scores_and_answers_as_on_one(tmp_path, tiny, vlm, kind):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    step = prepared(settings_for(tmp_path, (vlm if ":" in kind else tiny)(kind))).step("evaluate")
    step.model = step.against
    [job] = step.tables().values()
    one, two = (job.load(*local_devices(count)) for count in (1, 2))
    assert len({weight.device for weight in two.parameters()}) == 2
    found, expected = (job.computation.compute(x, list(job.examples), 512) for x in (two, one))
    assert found == expected

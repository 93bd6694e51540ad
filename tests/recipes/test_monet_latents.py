"""The three stages put an answer into the latents, and the verdict says whether they did."""

import runpy
from pathlib import Path

import pytest

from tests.support.runs import carry_out
from vlmcore.config.loading import load_config
from vlmcore.steps import finishing

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.slow
def test_latents_carry_the_answer_if_only_they_see_the_picture(tmp_path, monkeypatch):
    monkeypatch.setattr(finishing, "_PLAIN", 16)  # the untrained model never ends
    tiles = runpy.run_path(str(EXAMPLES / "tiles.py"))
    tiles["write_rows"](tmp_path, {"train": 300, "test": 40}, tiles=3)
    tiles["write_model"](tmp_path / "model", layers=2)
    changes = [f"model.path={tmp_path}/model", f"store.path={tmp_path}/store"]
    changes += [f"data.train={tmp_path}/train.jsonl", f"data.eval={tmp_path}/test.jsonl"]
    changes += ["train.global_batch=16", "train.learning_rate=4e-3", "compute.loader_workers=0"]
    changes += [f"monet.stage{n}.max_steps={x}" for n, x in enumerate((30, 90, 360), 1)]
    settings = load_config(EXAMPLES / "monet-tiles-tiny.yaml", changes).model_dump(mode="json")

    hidden = carry_out(settings).record.step("evaluate")
    assert hidden.metrics["correct"] > 0.7 and hidden.metrics["correct_swapped"] < 0.4
    assert "% of it comes through the latents" in hidden.scores["verdict"]

    seeing = "monet.stage3={max_steps: 80, hide_question_images: false}"
    seen = carry_out(settings, seeing).record.step("evaluate")
    assert "It is not shown to come through the latents" in seen.scores["verdict"]

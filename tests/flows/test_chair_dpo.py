import math

import pytest
from mlflow import MlflowClient

from tests.support.chair import chair_settings, detecting, question, write_detector
from tests.support.cli import report, steps, write_config


@pytest.mark.slow
def test_images_and_questions_become_a_model_and_a_page(tmp_path, vlm, prefect_api):
    rows = list(map(question, range(6)))
    settings = chair_settings(tmp_path, vlm("own:qwen3_vl"), rows[:4], rows[4:])
    changes = (*detecting(write_detector(tmp_path / "detector")), "chair_dpo.keep_ties=true")

    found = report("run", write_config(tmp_path, settings), *changes)

    names = ["prepare", "detect", "sample", "score", "reference", "train", "evaluate"]
    assert {s["name"]: s["state"] for s in found["steps"]} == dict.fromkeys(names, "completed")
    assert steps(found)["score"]["keys"]["vocabulary"].endswith("letters.txt")
    assert steps(found)["train"]["first"]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    client = MlflowClient(found["mlflow_uri"])
    logged = client.get_run(found["mlflow_run"]).data.metrics
    assert {"score/tie_share", "eval/chair_s_before", "eval/chair_s"} <= set(logged)
    files = client.list_artifacts(found["mlflow_run"], "evaluate")
    assert "evaluate/answers.html" in [file.path for file in files]

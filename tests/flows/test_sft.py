import csv
import json
from pathlib import Path

import pytest

from tests.flows.test_runs import mlflow_at
from tests.support.cli import invoke, report, steps, write_config
from tests.support.vision import write_pictures

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("prefect_api")]


def test_a_table_of_questions_becomes_a_model_with_samples_in_mlflow(tmp_path, vlm, home):
    write_pictures(tmp_path / "pictures")
    rows = [(f"{n}.png", "What is it?", name) for n, name in enumerate(("cat", "dog", "fish"))]
    with (tmp_path / "rows.csv").open("w") as file:
        csv.writer(file, delimiter=";").writerows([("File", "Query", "Label"), *rows])
    columns = {"question": "query", "answer": "label", "image": "file"}
    settings = {
        "recipe": "sft",
        "model": {"path": str(vlm("own:qwen3_vl"))},
        "data": {
            "train": "rows.csv",
            "eval": "rows.csv",
            "image_root": "pictures",
            "columns": columns,
        },
        "train": {"epochs": 60, "learning_rate": 1e-2},
        "sft": {"max_new_tokens": 8},
    }
    done = report("run", write_config(tmp_path, settings))
    assert [step["state"] for step in done["steps"]] == ["completed"] * 3
    assert steps(done)["evaluate"]["metrics"]["correct"] == 1

    client = mlflow_at(home)
    assert client.get_run(done["mlflow_run"]).data.metrics["eval/correct_before"] == 0
    tags = client.get_run(done["mlflow_run"]).data.tags
    assert tags["vlmflow.verdict"] == done["verdict"] and "No row counts" in done["verdict"]
    path = client.download_artifacts(done["mlflow_run"], "evaluate/samples.json", tmp_path)
    table = json.loads(Path(path).read_text())
    assert [row[table["columns"].index("after")] for row in table["data"]] == ["cat", "dog", "fish"]
    asked = invoke("generate", done["run"], "What is it?", "--image", tmp_path / "pictures/1.png")
    assert asked == {"text": "dog", "cut": False}

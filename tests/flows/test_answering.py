"""`predict` and `evaluate` as users start them, with Prefect and MLflow."""

import json

import pytest

import vlmflow
from tests.evaluation.test_models import ROWS
from tests.flows.test_runs import mlflow_at
from tests.support import cli
from tests.support.runs import write_rows
from tests.support.vision import write_pictures

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("prefect_api")]


def test_two_workers_predict_and_evaluate_reuses_their_answers(tmp_path, vlm, home, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_pictures(tmp_path)
    write_rows(tmp_path / "rows.jsonl", ROWS)
    for name in ("base", "same"):
        (tmp_path / name).symlink_to(vlm("own:qwen3_vl"))
    spread = "compute.devices=2", "precompute.shard_rows=4"
    done = vlmflow.predict("base", "rows.jsonl", "predict.max_new_tokens=4", *spread, out="o.json")
    assert (done["out"], len(done["steps"][1]["tasks"])) == (str(tmp_path / "o.json"), 4)

    uploaded = mlflow_at(home).list_artifacts(done["mlflow_run"], "predict")
    assert "predict/o.json" in {artifact.path for artifact in uploaded}

    said = json.loads((tmp_path / "o.json").read_text())
    rows = [row | {"answer": row["prediction"] * (1 + row["id"] % 2)} for row in said]
    write_rows(tmp_path / "known.jsonl", rows)
    options = {"models": ["base", "same"], "metric": "exact", "by": "image"}
    found = vlmflow.evaluate("known.jsonl", "evaluate.max_new_tokens=4", **options)
    assert (found["metric"], found["rows"], len(found["categories"])) == ("exact", 16, 4)
    assert [(m["model"], m["score"]) for m in found["models"]] == [("base", 0.5), ("same", 0.5)]
    expected = {"model": "same", "against": "base", "score": 0, "low": 0, "high": 0}
    assert found["differences"][0].items() >= expected.items()
    assert found["details"]["steps"][1]["rows_computed"] == 0
    logged = mlflow_at(home).get_run(found["details"]["mlflow_run"]).data
    assert (logged.metrics["eval/exact"], logged.metrics["eval/gain_high"]) == (0.5, 0)
    assert "is within chance." in logged.tags["vlmflow.verdict"]

    shown = cli.vlmflow("evaluate", "known.jsonl", "--metric=exact").stdout
    assert shown.splitlines()[-1].startswith("exact on 16 rows in 11 groups: 0.500 (95% ")

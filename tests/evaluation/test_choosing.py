"""Where no metric is named the references choose one, and a function may name its own parts."""

import pytest

from tests.support.runs import carry_out, retry, write_rows
from vlmcore.config.loading import build_config
from vlmcore.errors import InputError
from vlmflow.cli.plan import make_plan
from vlmflow.tasks.reporting.results import final_metrics

LONG = "a man rides a horse along the beach"
PARTS = """
def parts(answer, row):
    return {"first letter": answer[0] == "a", "length": row["length"]} | row.get("more", {})
"""


def settings_of(recipe, folder, model, answer):
    rows = [{"question": f"Say {n}.", "answer": answer} for n in range(6)]
    data = {"train": write_rows(folder / "train.jsonl", rows[:3])}
    data["eval"] = write_rows(folder / "eval.jsonl", rows[3:])
    return {
        "recipe": recipe,
        "model": {"path": str(model), "dtype": "float32"},
        "data": {split: str(path) for split, path in data.items()},
        "store": {"path": str(folder / "store")},
        "train": {"max_steps": 1},
        recipe: {"max_new_tokens": 2} | ({"teacher": str(model)} if recipe == "distill" else {}),
    }


def evaluated(folder, rows, *overrides):
    data = {"eval": str(write_rows(folder / "rows.jsonl", rows))}
    settings = {"recipe": "evaluate", "data": data, "store": {"path": str(folder / "store")}}
    return carry_out(settings, *overrides).record


@pytest.mark.parametrize(
    ("recipe", "answer", "metric", "beside"),
    [
        ("sft", "red", "correct", "loss"),
        ("sft", {"shop": "Mill"}, "fields", "shop"),
        ("sft", LONG, "loss", "rouge_l"),
        ("distill", "red", "correct", "correct/teacher"),
        ("distill", LONG, "kl", "rouge_l"),
    ],
)
def test_the_verdict_is_by_the_metric_that_plan_names(
    tmp_path, tiny, recipe, answer, metric, beside
):
    settings = settings_of(recipe, tmp_path, tiny("llama"), answer)
    if recipe == "distill" and metric == "correct":  # it is its own teacher
        with pytest.raises(InputError, match="the teacher is no better than the student"):
            carry_out(settings)
        settings["distill"]["allow_weak_teacher"] = True
    assert make_plan(build_config(settings))["metric"] == metric
    record = carry_out(settings).record
    assert record.step("evaluate").scores["metric"] == metric
    assert any(name.endswith(f"/{beside}") for name in final_metrics(record))


def test_a_named_match_keeps_its_meaning_also_in_a_retry(tmp_path, tiny):
    settings = settings_of("sft", tmp_path, tiny("llama"), LONG)
    first = carry_out(settings, "sft.match=exact").record
    for record in (first, retry(tmp_path / "store", first.run).record):
        assert record.step("evaluate").scores["metric"] == "accuracy"


@pytest.mark.parametrize(
    ("answer", "prediction", "metric", "score"),
    [
        (1200, "It is $1,200.", "correct", 1),
        ({"a": 1, "b": 2}, '{"b": 2, "a": 3}', "fields", 0.5),
        (LONG, LONG.replace("man rides", "dog chases"), "rouge_l", 0.75),
    ],
)
def test_evaluate_needs_no_metric(tmp_path, answer, prediction, metric, score):
    found = evaluated(tmp_path, [{"answer": answer, "prediction": prediction}]).steps[-1].scores
    assert (found["metric"], found["models"][0]["score"]) == (metric, score)


def test_a_function_may_return_named_parts(tmp_path):
    (tmp_path / "mine.py").write_text(PARTS)
    rows = [{"prediction": "a", "length": 0.5}, {"prediction": "b", "length": None}]
    rows += [{"prediction": "a", "length": 0, "more": {"score": 0.15}}]
    found = evaluated(tmp_path, rows, f"evaluate.metric={tmp_path}/mine.py:parts").steps[-1].scores
    assert found["models"][0]["score"] == pytest.approx((0.75 + 0 + 0.15) / 3)
    parts = {part["name"]: part["models"][0]["score"] for part in found["parts"]}
    assert parts == pytest.approx({"first letter": 2 / 3, "length": 0.25})
    rows[1]["length"] = 7
    with pytest.raises(InputError, match="row 2: it returned '7' as 'length', and not a number"):
        evaluated(tmp_path, rows, f"evaluate.metric={tmp_path}/mine.py:parts")

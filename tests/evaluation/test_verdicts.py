"""Gains that are there, and gains that are not, from a run's files to its verdict."""

from pathlib import Path

import pytest

from tests.support.cli import invoke
from tests.support.models import WORDS
from tests.support.runs import carry_out, write_rows
from tests.support.vision import sft_settings

ROWS = [{"question": f"{one} {other}", "answer": "cat"} for one in WORDS[:8] for other in WORDS[:4]]
TRAIN, NEW = ROWS[:16], ROWS[16:]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("verdicts")


@pytest.fixture(scope="module")
def run(folder, vlm):
    """Teaches a model to say `cat`, once, and scores it on the given rows."""
    settings = sft_settings(folder, vlm("own:qwen3_vl"), TRAIN)
    settings["train"] |= {"epochs": 20, "global_batch": 16, "learning_rate": 1e-2}
    settings |= {"evaluate": {"metric": "correct"}, "compute": {"loader_workers": 0}}

    def run(held_out, *overrides):
        path = write_rows(folder / "eval.jsonl", held_out)
        record = carry_out(settings, f"data.eval={path}", *overrides).record
        return invoke("status", record.run, "--store", folder / "store")

    return run


def counts(report):
    return tuple(report["result"][name] for name in ("rows", "left_out", "outcome"))


def test_a_gain_stands_on_the_rows_that_were_not_trained_on(run):
    report = run([*NEW, *(row | {"answer": "dog."} for row in TRAIN[:4])])
    figures = {"before": 0, "after": 1, "gain": 1, "low": 1, "high": 1, "outcome": "better"}
    assert report["result"] == {"metric": "correct", "rows": 16, "left_out": 4, **figures}
    assert report["verdict"] == (
        "correct on 16 held-out rows: 0.000 before, 1.000 after. A gain: +1.000 (95% interval "
        "+1.000 to +1.000). Left out, as trained on: 4 more rows."
    )
    assert report["steps"][-1]["metrics"]["correct"] == 1
    assert "Left out, as trained on: 4" in Path(report["steps"][-1]["files"][0]).read_text()


def test_training_rows_show_no_gain(run):
    report = run([*TRAIN[4:], *(row | {"answer": "cat."} for row in TRAIN[:4])])
    assert counts(report) == (0, 16, "chance") and report["result"]["gain"] is None
    assert report["verdict"].startswith("No row counts, since each held-out row was trained on.")


def test_one_row_twenty_times_shows_no_gain(run):
    assert counts(run(NEW[:1] * 20)) == (20, 0, "chance")


def test_rows_that_trained_any_earlier_model_do_not_count(run, folder):
    model = run(NEW)["model"]
    for number in range(2):
        own = write_rows(folder / f"more{number}.jsonl", NEW[number : number + 1])
        report = run(ROWS, f"model.path={model}", f"data.train={own}", "train.epochs=1")
        assert counts(report)[:2] == (15 - number, 17 + number)
        model = report["model"]


@pytest.mark.parametrize("change", ["data.limit=16", "data.prompt='Say: {question}'"])
def test_evaluate_knows_a_models_own_training_file(run, folder, vlm, change):
    settings = {"recipe": "evaluate", "model": {"path": str(vlm("own:qwen3_vl"))}}
    settings |= {"data": {"eval": str(folder / "train.jsonl")}}
    settings |= {
        "evaluate": {"models": [run(NEW)["run"]], "metric": "correct", "max_new_tokens": 6}
    }
    scores = carry_out(settings, f"store.path={folder}/store", change).record.steps[-1].scores
    assert (scores["rows"], scores["left_out"]) == (0, 16)
    assert scores["differences"][0]["outcome"] == "chance"


def test_an_export_is_known_for_what_trained_it(run, folder):
    invoke("export", run(NEW)["run"], folder / "export", "--store", folder / "store")
    own = write_rows(folder / "one.jsonl", NEW[:1])
    report = run(ROWS, f"model.path={folder}/export", f"data.train={own}", "train.epochs=1")
    assert counts(report)[:2] == (15, 17)


def test_cut_answers_are_finished_and_then_serve_evaluate(tmp_path, vlm):
    """The model says the whole answer before and after, and the limit hides that."""
    rows = [row | {"answer": "the red tall cat"} for row in ROWS]
    settings = sft_settings(tmp_path, vlm("own:qwen3_vl"), rows[:16])
    settings["train"] |= {"epochs": 30, "global_batch": 16, "learning_rate": 1e-2}
    settings |= {"evaluate": {"metric": "exact"}, "compute": {"loader_workers": 0}}
    held_out = write_rows(tmp_path / "eval.jsonl", rows[16:24])
    changes = f"model.path={carry_out(settings).record.model}", f"data.eval={held_out}"
    changes += "train.epochs=1", "train.learning_rate=1e-5", "sft.max_new_tokens=2"
    record = carry_out(settings, *changes).record
    found = record.steps[-1]
    assert [(model["score"], model["cut"]) for model in found.scores["models"]] == [(1, 0)] * 2
    assert found.rows_ever_computed == 4 * 8 and found.samples[0]["after"] == "the red tall cat"
    assert carry_out(settings, *changes).computed == {"evaluate": 0}
    own = {"recipe": "evaluate", "model": {"path": record.run}, "store": settings["store"]}
    own |= {"data": {"eval": str(held_out)}, "evaluate": {"metric": "exact"}}
    for limit, score in (("null", 1), (2, 0)):
        again = carry_out(own, f"evaluate.max_new_tokens={limit}")
        assert again.computed == {"evaluate": 0}
        assert again.record.steps[-1].scores["models"][0]["score"] == score

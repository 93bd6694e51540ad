"""By default an answer runs to its end, and one that is cut says so."""

import csv
import json

import pyarrow.parquet as pq
import pytest

from tests.support.cli import invoke
from tests.support.runs import carry_out, retry, write_rows
from vlmcore.hardware import local_device
from vlmcore.models.staged import StagedModel
from vlmcore.precompute import shards
from vlmcore.steps.masked import answerer as generation
from vlmcore.store.runs import Runs

LONG = "".join(f"{n}," for n in range(50))  # 140 tokens
ROWS = [{"question": "Count.", "answer": LONG}, {"question": "Hello.", "answer": "Hi."}]


@pytest.fixture(scope="module")
def taught(tmp_path_factory, tiny):
    """A folder whose store has `sft@latest`, which knows `ROWS` by heart."""
    folder = tmp_path_factory.mktemp("taught")
    settings = {"recipe": "sft", "model": {"path": str(tiny("llama"))}}
    settings["data"] = {"train": str(write_rows(folder / "rows.jsonl", ROWS))}
    settings["train"] = {"epochs": 200, "global_batch": 2, "learning_rate": 1e-2}
    carry_out(settings | {"store": {"path": str(folder / "store")}}, "compute.loader_workers=0")
    return folder


def predict(folder, out, *overrides, model="sft@latest", data="rows.jsonl"):
    settings = {"recipe": "predict", "model": {"path": str(model)}, "predict": {"out": str(out)}}
    settings |= {"data": {"eval": str(folder / data)}, "store": {"path": str(folder / "store")}}
    return carry_out(settings, *overrides)


def said(out):
    return [(row["prediction"], row.get("prediction_cut")) for row in json.loads(out.read_text())]


def test_only_a_long_answer_gets_more_room(taught, tmp_path, monkeypatch):
    asked, answers = [], StagedModel.answers

    def noting(model, prompts, length, *others):
        asked.append((len(prompts.lengths), length - 1 > 128))
        return answers(model, prompts, length, *others)

    monkeypatch.setattr(StagedModel, "answers", noting)
    predict(taught, out := tmp_path / "out.json")
    assert said(out) == [(LONG, None), ("Hi.", None)]
    assert asked[-2:] == [(2, False), (1, True)]  # after those of the probe


def test_long_answers_show_the_watchdog_that_they_move(taught, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "_SECONDS_UNHEARD", 0)
    done = predict(taught, tmp_path / "out.json", "predict.max_new_tokens=9")
    [job], reports = done.recipe.step("predict").tables().values(), []
    computer = shards.ShardComputer(job, job.load(local_device()), 256)
    computer.compute(job.examples.column("key").tolist(), on_rows=reports.append)
    assert reports.count(0) >= 9 and sum(reports) == 2


def test_generate_runs_to_the_end_or_says_that_it_did_not(taught):
    asked = "generate", "sft@latest", "Count.", "--store", taught / "store"
    assert invoke(*asked) == {"text": LONG, "cut": False}
    assert invoke(*asked, "--max-new-tokens=140") == {"text": LONG, "cut": False}
    assert invoke(*asked, "--max-new-tokens=139") == {"text": LONG[:-1], "cut": True}


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "tsv", "parquet"])
def test_a_cut_row_is_marked_in_every_format_and_counted_when_scored(taught, tmp_path, suffix):
    predict(taught, out := tmp_path / f"out.{suffix}", "predict.max_new_tokens=3")
    rows = {
        "jsonl": lambda: map(json.loads, out.read_text().splitlines()),
        "json": lambda: json.loads(out.read_text()),
        "csv": lambda: csv.DictReader(out.open()),
        "tsv": lambda: csv.DictReader(out.open(), delimiter="\t"),
        "parquet": lambda: pq.read_table(out).to_pylist(),
    }[suffix]()
    marks = [(row["prediction"], bool(row.get("prediction_cut"))) for row in rows]
    assert marks == [("0,1", True), ("Hi.", False)]

    settings = {"recipe": "evaluate", "data": {"eval": str(out)}, "evaluate": {"metric": "exact"}}
    scored = carry_out(settings | {"store": {"path": str(tmp_path / "store")}})
    assert scored.record.step("evaluate").scores["models"][0]["cut"] == 1
    predict(taught, again := tmp_path / "again.json", "predict.max_new_tokens=200", data=out)
    assert said(again) == [(LONG, None), ("Hi.", None)]


def test_a_record_from_before_answers_grew_is_retried_with_its_limit(taught, tmp_path):
    first = predict(taught, out := tmp_path / "out.json", "predict.max_new_tokens=128")
    first.record.config["predict"]["max_new_tokens"] = None
    del first.record.pins["answers_grow"]
    Runs(first.recipe.store).save(first.record)
    out.unlink()
    assert retry(taught / "store", first.record.run).computed == {"predict": 0}
    assert said(out) == [(LONG[:128], True), ("Hi.", None)]


def test_a_table_of_positions_cuts_each_answer_where_it_would_alone(tmp_path, tiny):
    rows = [{"question": "x" * 100}, {"question": "x" * 60}]
    write_rows(tmp_path / "rows.jsonl", rows)
    predict(tmp_path, out := tmp_path / "out.json", model=tiny("gpt2"))
    alone = [invoke("generate", tiny("gpt2"), row["question"]) for row in rows]
    assert said(out) == [(found["text"], True) for found in alone]


def test_a_masked_model_gets_more_masks_as_far_as_they_fit(tmp_path, llada, monkeypatch):
    given = []

    def endless(model, prompt, mask_id, end_id, length, *others):
        given.append((length, len(prompt) + length + 1))
        return [50] * length

    monkeypatch.setattr(generation, "unmask", endless)
    write_rows(tmp_path / "rows.jsonl", ROWS[:1])
    predict(tmp_path, out := tmp_path / "out.json", "data.max_length=400", model=llada)
    assert [length for length, _ in given[:-1]] == [128, 256] and given[-1][1] == 400
    assert said(out)[0][1] is True

"""`predict` and `evaluate` with models, through the executor."""

import csv
import json
import shutil

import pyarrow.parquet as pq
import pytest

from tests.support.cli import invoke
from tests.support.runs import carry_out, kto_rows, kto_settings, write_rows
from tests.support.vision import sft_settings, turn, write_pictures
from vlmcore.errors import InputError
from vlmflow.tasks.reporting.results import final_metrics

WORDS = ["cat", "dog", "fish", "tree", "stone", "red", "green", "tall"]
ROWS = [
    {"id": n, "image": f"{n % 3}.png", "question": f"{word}?", "answer": WORDS[-n]}
    for n, word in enumerate(WORDS)
] + [{"id": 8 + n, "question": f"the {word}", "answer": word} for n, word in enumerate(WORDS)]


@pytest.fixture(scope="module")
def taught(tmp_path_factory, vlm):
    """A folder whose store has `tuned@latest`, which knows `ROWS` by heart, and that run."""
    folder = tmp_path_factory.mktemp("taught")
    settings = sft_settings(folder, vlm("own:qwen3_vl"), ROWS) | {"name": "tuned"}
    changes = ["train.epochs=60", "train.global_batch=16", "train.learning_rate=1e-2"]
    changes += [f"data.eval={folder}/train.jsonl", "sft.max_new_tokens=6", "evaluate.metric=anls"]
    return folder, carry_out(settings, "compute.loader_workers=0", *changes).record


def answering(recipe, folder, data, model, *overrides):
    settings = {"recipe": recipe, "model": {"path": str(model)}, "data": {"eval": str(data)}}
    settings |= {"store": {"path": str(folder / "store")}, recipe: {"max_new_tokens": 6}}
    return carry_out(settings, *overrides)


def predict(folder, data, model, out, *overrides):
    return answering("predict", folder, data, model, f"predict.out={out}", *overrides)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_run_on_its_training_rows_gives_their_figures_and_no_gain(taught):
    folder, record = taught
    report = invoke("status", record.run, "--store", folder / "store")
    assert "On these 16, anls is 0.000 before, 1.000 after, which says" in report["verdict"]
    assert report["overlap"] == {"rows": 16, "images": 3, "first": "train.jsonl row 1"}
    found = final_metrics(record)
    assert "eval/gain" not in found and found["eval/cut_share_before"] == 1
    compared = invoke("compare", record.run, "--store", folder / "store")
    assert (compared["by"], compared["runs"][0]["verdict"]) == ("eval/anls", report["verdict"])


def test_models_are_scored_once_whatever_the_metric_or_command(taught, vlm, tmp_path):
    folder, record = taught
    data, base = folder / "train.jsonl", vlm("own:qwen3_vl")
    others = f"evaluate.models=[{vlm('idefics3')}, tuned@latest, {record.run}]"
    first = answering("evaluate", folder, data, base, others, "evaluate.metric=exact")
    found = first.record.step("evaluate").scores
    assert first.computed == {"evaluate": 16}  # the run has answered for the other two
    assert [model["score"] for model in found["models"]] == [0, 0, 1, 1]
    assert [d["against"] for d in found["differences"]] == [str(base)] * 3
    again = answering("evaluate", folder, data, "tuned@latest", "evaluate.metric=contains")
    written = predict(folder, data, "tuned@latest", tmp_path / "out.jsonl")
    assert (again.computed, written.computed) == ({"evaluate": 0}, {"predict": 0})
    assert lines(tmp_path / "out.jsonl") == [row | {"prediction": row["answer"]} for row in ROWS]


@pytest.mark.parametrize(
    ("parts", "towers"), [("language_model", 1), ("projector, language_model", 2)]
)
def test_an_adapter_shares_its_bases_image_features_unless_it_changes_them(
    tmp_path, vlm, parts, towers
):
    base, changes = vlm("own:qwen3_vl"), ("train.lora.r=2", f"train.parts=[{parts}]")
    carry_out(sft_settings(tmp_path, base, ROWS[:4]), "precompute.image_features=false", *changes)
    own = tmp_path / "train.jsonl", base, "evaluate.models=sft@latest", "evaluate.metric=exact"
    stored = answering("evaluate", tmp_path, *own)
    tables = stored.recipe.store.descriptions("tables")
    assert [found["name"] for found in tables.values()].count("image_features") == towers
    for folder in tables:
        shutil.rmtree(folder)
    plain = answering("evaluate", tmp_path, *own, "precompute.image_features=false")
    assert plain.computed == {"evaluate": 8}
    assert plain.record.step("evaluate").samples == stored.record.step("evaluate").samples


def test_no_row_is_lost_or_moved_and_none_needs_an_answer(taught, tmp_path):
    folder, _ = taught
    data = folder / "mixed.jsonl"
    good = '{"question": "the cat", "price": 1.50, "prediction": "old"}'
    chat = json.dumps({"messages": [turn("user", "the dog")]})
    data.write_text("\n".join([good, '{"question": "?", "image": "no.png"}', "{", chat, good]))
    changes = "data.max_rejected=0.5", "precompute.shard_rows=1"
    outcome = predict(folder, data, "tuned@latest", tmp_path / "out.jsonl", *changes)
    found = lines(tmp_path / "out.jsonl")
    assert [row["prediction"] for row in found] == ["cat", None, None, "dog", "cat"]
    assert "no.png" in found[1]["prediction_error"] and found[1]["image"] == "no.png"
    assert '"price": 1.50' in (tmp_path / "out.jsonl").read_text()
    assert outcome.record.data_report["rows"]["rejected"] == 2


@pytest.mark.parametrize("suffix", ["csv", "tsv", "json", "parquet"])
def test_each_format_holds_the_rows_and_can_be_scored(taught, tmp_path, suffix):
    folder, out = taught[0], tmp_path / f"out.{suffix}"
    predict(folder, folder / "train.jsonl", "tuned@latest", out)
    if suffix.endswith("sv"):
        found = list(csv.DictReader(out.open(), delimiter="," if suffix == "csv" else "\t"))
    else:
        found = json.loads(out.read_text()) if suffix == "json" else pq.read_table(out).to_pylist()
    assert [(int(row["id"]), row["prediction"]) for row in found] == [
        (row["id"], row["answer"]) for row in ROWS
    ]
    scored = answering("evaluate", folder, out, "x", "model.path=null", "evaluate.metric=exact")
    assert final_metrics(scored.record)["eval/exact"] == 1


@pytest.mark.parametrize(
    ("out", "message"),
    [("train.jsonl", "is one of the files"), ("a.txt", "should end"), ("0.png/a.csv", "cannot be")],
)
def test_a_bad_destination_is_refused_before_any_answer(taught, out, message):
    folder, _ = taught
    with pytest.raises(InputError, match=message):
        predict(folder, folder / "train.jsonl", "tuned@latest", folder / out)


@pytest.mark.parametrize("family", ["llada", "llava", "own:qwen2_5_vl"])
def test_a_batchs_answers_are_those_of_generate(tmp_path, vlm, llada, family):
    write_pictures(tmp_path)
    model = llada if family == "llada" else vlm(family)
    rows = [ROWS[8], ROWS[9] | {"question": "a tall green tree"}] if model == llada else ROWS[6:10]
    predict(tmp_path, write_rows(tmp_path / "rows.jsonl", rows), model, tmp_path / "out.jsonl")
    for row in lines(tmp_path / "out.jsonl"):
        image = [f"--image={tmp_path / row['image']}"] if "image" in row else []
        alone = invoke("generate", model, row["question"], *image, "--max-new-tokens=6")
        assert row["prediction"] == alone["text"] != ""


@pytest.mark.parametrize(
    ("held_out", "words"),
    [
        (None, "No rows were held out"),
        ([1, 2], "The held-out rows give no auc"),
        ([0, 1, 2, 3], "is within chance"),
    ],
)
def test_a_run_that_cannot_show_a_gain_says_so(tmp_path, bert, held_out, words):
    settings = kto_settings(tmp_path, bert)
    if held_out:
        rows = kto_rows(4, seed=1)
        path = write_rows(tmp_path / "eval.jsonl", [rows[n] for n in held_out])
        settings["data"]["eval"] = str(path)
    run = carry_out(settings).record.run
    assert words in invoke("status", run, "--store", tmp_path / "store")["verdict"]

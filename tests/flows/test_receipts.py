"""A command that has nothing to do learns so from the store, and never wrongly."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from tests.soak import subjects
from tests.support.cli import report, steps, write_config
from tests.support.runs import Outcome, carry_out, write_rows
from tests.support.vision import picture
from vlmcore.config.loading import build_config
from vlmcore.store.root import Store
from vlmflow.tasks.reporting.publishing import force
from vlmflow.tasks.runs.inputs import RunInputs
from vlmflow.tasks.runs.notes import abandoned_notes
from vlmflow.tasks.runs.receipts import unchanged_run, write_receipt
from vlmflow.tasks.runs.run import Run

METRIC = """
from pathlib import Path

def right(answer, row):
    return float(answer == Path(__file__).with_name("wanted.txt").read_text())
"""


@pytest.fixture
def night(tmp_path, vlm, used_home):
    """Its inputs are of every kind: rows, images, a model, a function with a file, and a guard."""
    settings = subjects.nightly(tmp_path, vlm) | {"store": {"path": str(tmp_path / "store")}}
    settings["model"]["path"] = str(shutil.copytree(settings["model"]["path"], tmp_path / "model"))
    (tmp_path / "rows").mkdir()
    shutil.move(settings["data"]["train"], tmp_path / "rows")
    settings["data"] |= {"train": str(tmp_path / "rows"), "image_root": str(tmp_path)}
    (tmp_path / "own.py").write_text(METRIC)
    (tmp_path / "wanted.txt").write_text("a")
    settings["evaluate"] = {"metric": f"{tmp_path / 'own.py'}:right"}
    guard = write_rows(tmp_path / "guard.jsonl", [{"question": "Why?", "answer": "so"}])
    (tmp_path / "guard.py").write_text("def right(answer, row):\n    return 1.0\n")
    settings["promote"]["guards"][0] |= {"data": str(guard), "metric": f"{tmp_path}/guard.py:right"}
    settings["promote"]["export"] = str(tmp_path / "served")
    settings["train"]["max_steps"] = 1
    return settings


def with_receipt(settings):
    run = Run.start(inputs := RunInputs.of(build_config(settings)))
    run.in_process = True
    record = Outcome(run).record
    write_receipt(record, run.store, inputs.surroundings)
    for note in abandoned_notes():  # which a flow would have settled
        note.discard()
    return record


def test_any_change_to_what_a_run_read_or_made_is_noticed(night, tmp_path):
    def double(path):
        save_file({name: 2 * x for name, x in load_file(path).items()}, path, {"format": "pt"})

    def promote_another():
        other = carry_out(night, "seed=7", "promote.when=never").record
        force(Store(tmp_path / "store"), other.run)

    def train_the_baseline(seed):
        carry_out(night, f"seed={seed}", "name=other", "promote={when: never}")

    train_the_baseline(1)
    night["promote"]["guards"][0]["baseline"] = "other@latest"
    row = {"question": "Who?", "answer": "you"}
    changes = {
        "a setting": lambda: night["sft"].update(max_new_tokens=3),
        "a new file": lambda: write_rows(tmp_path / "rows/more.jsonl", [row]),
        "an image": lambda: picture(130, 130, 9).save(tmp_path / "0.png"),
        "a guard": lambda: write_rows(tmp_path / "guard.jsonl", [row | {"question": "How?"}]),
        "the weights": lambda: double(tmp_path / "model/model.safetensors"),
        "a function": lambda: (tmp_path / "own.py").write_text(f"{METRIC}\n# Again\n"),
        "what it reads": lambda: (tmp_path / "wanted.txt").write_text("b"),
        "a guard's": lambda: (tmp_path / "guard.py").write_text(METRIC),
        "a name": lambda: train_the_baseline(2),
        "a table": lambda: shutil.rmtree(tmp_path / "store/tables"),
        "the model": lambda: next(Path(record.model).glob("*.safetensors")).write_text(""),
        "the export": (tmp_path / "served").unlink,
        "the champion": promote_another,
    }
    for name, change in changes.items():
        record = with_receipt(night)
        assert unchanged_run(build_config(night)).run == record.run, f"before {name}"
        change()
        assert unchanged_run(build_config(night)) is None, name


@pytest.mark.slow
def test_the_command_then_imports_no_torch_and_starts_no_run(night, tmp_path, prefect_api):
    first = report("run", config := write_config(tmp_path, night))
    line = [sys.executable, "-X", "importtime", "-m", "vlmflow", "run", config, "--json"]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    imported = {own.rpartition("|")[2].strip() for own in done.stderr.splitlines()}
    assert "pyarrow" in imported and not imported & {"torch", "transformers", "prefect", "mlflow"}
    again = json.loads(done.stdout)
    assert again["unchanged"] and f"Nothing is new since {first['run']}." in done.stderr
    assert all(again[key] == first[key] for key in ("run", "model", "result", "mlflow_run"))
    assert first["promotion"]["promoted"] and not again["promotion"]["promoted"]
    assert {step["state"] for step in again["steps"]} == {"reused"}
    assert (
        steps(again)["evaluate"]["rows_computed"] == 0 < steps(first)["evaluate"]["rows_computed"]
    )

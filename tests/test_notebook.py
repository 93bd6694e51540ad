"""Rows in memory, and the example notebook in a real kernel."""

import datasets
import nbformat
import numpy as np
import pandas as pd
import PIL.Image
import pytest
from nbclient import NotebookClient

import vlmflow
from tests.support.runs import prepared
from tests.support.vision import chat_rows, picture, sft_settings
from tests.test_docs import ROOT
from vlmflow.api.rows_in_memory import as_files


def keys(settings, train):
    with as_files({"train": train}) as data:
        return [row["key"] for row in prepared(settings | {"data": data}).rows()["train"]]


def test_rows_in_memory_have_the_keys_of_their_file(tmp_path, vlm, home, monkeypatch):
    monkeypatch.chdir(tmp_path)
    picture(64, 80).save("photo.jpg")
    rows = [
        {"image": name, "question": "How many?", "answer": 3} for name in ("0.png", "photo.jpg")
    ]
    rows.append({"question": "None?", "answer": 0})
    settings = sft_settings(tmp_path, vlm("own:qwen3_vl"), rows)
    expected = keys(settings, settings["data"]["train"])
    drawn = [
        rows[0] | {"image": picture(130, 130)},
        rows[1] | {"image": PIL.Image.open("photo.jpg")},
        rows[2],
    ]
    dataset = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())
    by_question = pd.DataFrame(drawn).set_index("question")
    for train in (
        rows,
        drawn,
        iter(drawn),
        pd.DataFrame(rows),
        by_question,
        pd.DataFrame(rows).set_index("question", drop=False),
        dataset,
        [dataset.take(1), rows[1:]],
    ):
        assert keys(settings, train) == expected
    drawn[1]["image"].putpixel((0, 0), (1, 2, 3))
    assert [a == b for a, b in zip(keys(settings, drawn), expected, strict=True)] == [
        True,
        False,
        True,
    ]
    assert not list((home / "inputs").iterdir())


def test_a_frames_arrays_and_gaps_read_as_lists_and_nothing(tmp_path, vlm, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = sft_settings(tmp_path, vlm("own:qwen3_vl"))
    frame = pd.DataFrame({"messages": [np.array(row["messages"]) for row in chat_rows()]})
    frame["system"] = pd.array([pd.NA] * 4, dtype="string")
    assert keys(settings, frame) == keys(settings, settings["data"]["train"])


def test_what_is_not_rows_is_not_looked_up_on_the_hub():
    frame = pd.DataFrame({"question": ["a"], "answer": ["b"]})
    with pytest.raises(ValueError, match="For rows in memory"):
        vlmflow.SftConfig(model={"path": "m"}, data={"train": frame})
    splits = datasets.DatasetDict(train=datasets.Dataset.from_pandas(frame))
    with pytest.raises(vlmflow.InputError, match="a DatasetDict is not rows"):
        vlmflow.plan({"recipe": "sft", "model": {"path": "m"}, "data": {"train": splits}})


@pytest.mark.slow
@pytest.mark.usefixtures("prefect_api")
def test_the_example_runs_in_a_kernel(tmp_path, vlm):
    notebook = nbformat.read(ROOT / "examples/dataframe-to-model.ipynb", as_version=4)
    [parameters] = (
        cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())
    )
    parameters.source = f"MODEL, EPOCHS = {{'path': {str(vlm('own:qwen3_vl'))!r}}}, 1"
    more = "print(vlmflow.compare('shapes@latest')['by'], len(vlmflow.plan(config)['steps']))"
    notebook.cells.append(nbformat.v4.new_code_cell(more))
    NotebookClient(notebook, timeout=800, resources={"metadata": {"path": str(tmp_path)}}).execute()
    printed = "".join(x.get("text", "") for cell in notebook.cells for x in cell.get("outputs", ()))
    for words in ("train: step 4/4", "correct on 8 held-out rows", "eval/correct 4"):
        assert words in printed
    assert "| train | train.jsonl | 16 |" in (tmp_path / "shapes-model/README.md").read_text()

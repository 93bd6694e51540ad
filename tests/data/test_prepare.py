import json

import numpy as np
import pyarrow as pa
import pytest

from tests.support.runs import kto_rows, kto_settings, prepared
from vlmcore.data import prepare
from vlmcore.data.examples import Examples
from vlmcore.errors import InputError


def test_bad_rows_are_set_aside_with_file_row_and_reason(tmp_path, llada):
    rows = kto_rows(40)
    rows[16]["label"], rows[30]["completion"] = "maybe", ""
    found = prepare.report(prepared(kto_settings(tmp_path, llada, rows)).prepared)
    assert found["rows"] == {"read": 40, "kept": 38, "rejected": 2, "cut": 0, "train": 38}
    assert found["rejected"] == [
        {
            "file": "train.jsonl",
            "row": 17,
            "reason": "its label is 'maybe', not true, false, 1 or 0",
        },
        {"file": "train.jsonl", "row": 31, "reason": "its completion is empty"},
    ]


def test_too_many_bad_rows_fail_and_all_are_listed(tmp_path, llada):
    rows = kto_rows(10) + [{"prompt": "a", "completion": "b"}] * 150
    settings = kto_settings(tmp_path, llada, rows)
    with pytest.raises(
        InputError, match=r"150 of 160(.|\n)*row 11: it has no label \(150 rows like"
    ):
        prepared(settings)
    found = prepared(settings, "data.max_rejected=1").prepared
    assert len(prepare.report(found)["rejected"]) == 100
    assert len(list(found["train"].rejected())) == 150


def test_an_empty_file_is_refused(tmp_path, llada):
    with pytest.raises(InputError, match=r"train\.jsonl has no rows"):
        prepared(kto_settings(tmp_path, llada, []))


def test_rows_are_tokenised_once_and_again_after_damage(tmp_path, llada):
    settings = kto_settings(tmp_path, llada)
    first = prepared(settings).prepared["train"]
    expected = list(first.examples)
    assert not first.reused and prepared(settings, "seed=1").prepared["train"].reused
    (first.folder / prepare.ROWS).unlink()
    again = prepared(settings).prepared["train"]
    assert not again.reused and list(again.examples) == expected


def test_asking_about_damaged_rows_deletes_nothing(tmp_path, llada):
    found = prepared(kto_settings(tmp_path, llada)).prepared["train"]
    (found.folder / prepare.ROWS).write_text("damaged")
    assert found.is_damaged() and not found.is_current()
    assert (found.folder / prepare.ROWS).read_text() == "damaged"


def test_rows_that_cannot_be_read_just_now_are_kept(tmp_path, llada):
    settings = kto_settings(tmp_path, llada)
    manifest = prepared(settings).prepared["train"].folder / "manifest.json"
    manifest.rename(tmp_path / "aside")
    manifest.symlink_to(manifest)  # an error that is no proof of damage
    with pytest.raises(OSError, match="symbolic links"):
        prepared(settings)
    (tmp_path / "aside").replace(manifest)
    assert prepared(settings).prepared["train"].reused


def test_rows_are_the_same_in_batches_of_any_size(tmp_path, llada, monkeypatch):
    rows = kto_rows(200)
    whole = prepared(kto_settings(tmp_path / "a", llada, rows)).prepared["train"].examples
    monkeypatch.setattr(prepare, "_BATCH_BYTES", 1)
    split = prepared(kto_settings(tmp_path / "b", llada, rows)).prepared["train"].examples
    assert (whole.table["key"].num_chunks, split.table["key"].num_chunks) == (1, 4)
    assert list(split) == list(whole)
    assert np.array_equal(split.canonical_order(), split.column("identity").argsort(kind="stable"))


def test_a_row_that_is_too_deep_is_set_aside(tmp_path, llada):
    rows = kto_rows(40)
    rows[4]["notes"] = json.loads("[" * 70 + "]" * 70)
    [rejected] = prepared(kto_settings(tmp_path, llada, rows)).prepared["train"].rejected()
    assert rejected["row"] == 5 and "past the limit of 64 levels" in rejected["reason"]


def test_limit_takes_the_first_rows(tmp_path, llada):
    rows = prepared(kto_settings(tmp_path, llada), "data.limit=3").prepared["train"].examples
    assert rows.column("row").tolist() == [1, 2, 3]


@pytest.mark.slow
def test_workers_give_the_rows_of_one_process(tmp_path, llada, monkeypatch):
    rows = kto_rows(400)
    rows[333]["label"] = 7
    alone = prepared(kto_settings(tmp_path / "a", llada, rows)).prepared["train"]
    monkeypatch.setattr(prepare, "SECONDS_BEFORE_WORKERS", 0)
    parallel = prepared(kto_settings(tmp_path / "b", llada, rows)).prepared["train"]
    assert list(parallel.examples) == list(alone.examples)
    assert [row["row"] for row in parallel.rejected()] == [334]


def test_rows_whose_columns_were_stored_in_another_order_are_joined():
    first, second = pa.table({"a": [1], "b": ["x"]}), pa.table({"b": ["y"], "a": [2]})
    joined = Examples.joined([Examples.of(first), Examples.of(second)])
    assert list(joined) == [{"a": 1, "b": "x"}, {"a": 2, "b": "y"}]

"""Answers that are no text, and the values that Arrow and pandas keep in other forms."""

import json
import pickle
from datetime import date, datetime, time, timedelta
from decimal import Decimal

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.test_containers import records
from vlmcore.config.data import Data
from vlmcore.data.shapes import Shapes
from vlmcore.data.values import JSON, parse_label
from vlmcore.data.writing import WRITERS, write_records
from vlmcore.errors import RowError
from vlmflow.api.rows_in_memory import as_files

USER = {"role": "user", "content": "Q"}


def parse(record, needs_answer=True, **data):
    return Shapes(Data(train=["a"], **data), True, needs_answer).parse(record)


def answer(record, **data):
    return parse(record, **data).turns[-1].text


def answers(source, **data):
    """Of a file, or of rows in memory. Records reach `prepare`'s workers pickled."""
    with as_files({"train": source}) as named:
        found = pickle.loads(pickle.dumps(records(named["train"])))
    return [answer({"question": "Q"} | record, **data) for record in found]


def in_turn(content):
    return {"messages": [USER, {"role": "assistant", "content": content}]}


@pytest.mark.parametrize(
    "text",
    [
        '{"total": 3.50, "shop": "Mühle 🙂", "tax": null, "Paid": true}',
        '[{"text": "Tea", "price": 3}, {"text": "Bun", "price": 2}]',
        '[{"text": "Tea", "price": 3}]',
        '[{"text": "Tea", "weight": 1}]',
        '[{"text": "Tea"}, {"text": "Bun"}]',
        '[{"type": "text", "text": "Tea", "page": 1}, {"type": "text", "text": "Bun", "page": 2}]',
        '[{"type": "drink", "text": "Tea"}]',
        '[{"question": "Why?", "answer": "So."}]',
        '{"text": ["Tea", "Bun"], "price": [3, 2]}',
        '{"text": "Tea"}',
        '{"value": 3}',
        '{"type": "invoice", "total": 3}',
        '{"image": "a.png", "label": "cat"}',
        '{"url": "https://example.com"}',
        '{"from": "Rome", "to": "Oslo"}',
        '[{"role": "developer", "name": "Al"}]',
        "[[1, 2], [3]]",
        "[10, 20, 30, 40]",
        "[]",
        "{}",
        "true",
        "false",
    ],
)
def test_an_answer_that_is_json_is_learned_as_typed(text):
    value = JSON.decode(text)
    rows = [
        {"question": "Q", "answer": value},
        {"instruction": "Q", "output": value},
        {"prompt": [USER], "completion": value},
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": value}]},
        {"texts": [{"user": "Q", "assistant": value}]},
        in_turn(value),
    ]
    assert [answer(row) for row in rows] == [text] * len(rows)
    assert not any(parse(row).fields.unread() for row in rows)
    if value not in ([], {}):
        pair = parse({"prompt": "Q", "chosen": value, "rejected": value})
        assert pair.turns[-1].text == pair.rejected.text == text
        assert answer({"question": "Q", "found": value}, answer="{found}") == text


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Q", "answer": {"type": "text", "text": "A cat."}},
        {"question": "Q", "answer": [{"type": "text", "text": t} for t in ("A ", "cat.")]},
        {"question": "Q", "answer": [{"text": "A cat.", "answer_start": n} for n in (1, 9)]},
        {"question": "Q", "answers": [{"text": "A cat.", "by": n} for n in (1, 2)]},
        in_turn([{"text": "A cat."}]),
        in_turn([{"type": "text", "text": "A cat.", "lang": "en"}]),
        in_turn([{"type": "text", "text": t, "citations": [1]} for t in ("A ", "cat.")]),
        in_turn([{"text": "A "}, {"image": "a.png"}, {"text": "cat."}]),
    ],
)
def test_parts_and_wrapped_answers_stay_text(row):
    assert answer(row) == "A cat."


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (in_turn([{"type": "tool_use", "name": "f"}]), "a part of type 'tool_use'"),
        ({"question": "Q", "answer": {"scan": b"..."}}, "a value in answer is bytes"),
        ({"prompt": "Q", "completion": [{"role": "asistant", "content": "A"}]}, "role 'asistant'"),
    ],
)
def test_what_is_not_data_is_not_learned_as_json(row, reason):
    with pytest.raises(RowError, match=reason):
        parse(row)


def test_records_in_a_question_are_json_too():
    items = [{"text": "Tea", "price": 3}, {"text": "Bun", "price": 2}]
    assert parse({"input": items, "output": "5"}).turns[0].text == json.dumps(items)
    row = parse({"instruction": "Add.", "input": items[0], "output": "3"})
    assert row.turns[0].text == f"Add.\n{json.dumps(items[0])}"


def test_a_struct_is_learned_without_the_keys_of_other_rows(tmp_path):
    given = [{"shop": "Mühle", "items": [{"text": "Tea"}, {"price": 2}]}, {"total": 3}]
    pq.write_table(pa.table({"answer": given}), tmp_path / "a.parquet")
    expected = [json.dumps(value, ensure_ascii=False) for value in given]
    assert answers(tmp_path / "a.parquet") == expected
    assert answers(tmp_path / "a.parquet", answer="{answer}") == expected
    assert answers(tmp_path / "a.parquet", answer="={answer.total}") == ["=", "=3"]


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pd.Series([0.1, 3], dtype="float32"), ["0.1", "3.0"]),
        (pd.Series([0.1], dtype="float16"), ["0.1"]),
        (pd.Series([0.1, None], dtype="Float32"), ["0.1", ""]),
        (pd.Series([{"p": np.array([0.1], "float32")}]), ['{"p": [0.1]}']),
        (pd.Series([3] * 99 + [None]), ["3"] * 99 + [""]),
        (pd.Series([3, None] + [2.5] * 99), ["3.0", ""] + ["2.5"] * 99),
        (pd.Series([3, None], dtype="category"), ["3", ""]),
        (pd.Series([True, None]), ["true", ""]),
        (pd.Series([date(2024, 1, 5)]), ["2024-01-05"]),
        (pd.Series([datetime(2024, 1, 5), None]), ["2024-01-05", ""]),
        (pd.Series([datetime(2024, 1, 5, 9, 30)]), ["2024-01-05 09:30:00"]),
        (pd.Series([time(9, 30)]), ["09:30:00"]),
        (pd.Series([timedelta(minutes=90)]), ["1:30:00"]),
        (pd.Series([Decimal("1.50")]), ["1.50"]),
        (pd.Series([{"on": date(2024, 1, 5), "sum": Decimal("1.50")}]), None),
    ],
)
def test_a_frames_values_read_the_same_in_memory_and_saved(tmp_path, column, expected):
    frame = pd.DataFrame({"question": "Q", "value": column})
    frame.to_parquet(tmp_path / "a.parquet", row_group_size=2)
    frame.to_feather(tmp_path / "a.arrow", chunksize=2)
    expected = expected or ['{"on": "2024-01-05", "sum": 1.50}']
    for source in (frame, tmp_path / "a.parquet", tmp_path / "a.arrow"):
        assert answers(source, answer="{value}") == expected


def labelled(names, values, **more):
    rows = datasets.Dataset.from_list([{"question": "Q", "label": n, **more} for n in values])
    label = datasets.ClassLabel(names=names)
    return rows.cast_column("label", datasets.List(label) if values[0] == [0, 1] else label)


def test_a_class_label_is_its_name(tmp_path):
    rows = labelled(["negative", "positive"], [1, 0])
    rows.to_parquet(tmp_path / "a.parquet")
    rows.save_to_disk(tmp_path / "saved")
    sources = [rows, rows.to_iterable_dataset(), rows.with_transform(lambda batch: batch)]
    for source in (*sources, tmp_path / "a.parquet", tmp_path / "saved"):
        assert answers(source, columns={"answer": "label"}) == ["positive", "negative"]
    assert answers(rows, answer="It is {label}.") == ["It is positive.", "It is negative."]
    several = labelled(["joy", "fear"], [[0, 1], [1]])
    assert answers(several, columns={"answer": "label"}) == ['["joy", "fear"]', '["fear"]']


@pytest.mark.parametrize("suffix", list(WRITERS))
def test_rows_that_are_written_again_keep_their_answers(tmp_path, suffix):
    rows = labelled(["negative", "positive"], [1, 0], on=date(2024, 1, 5), answer=["a", "b", "b"])
    rows.add_column("sum", np.array([0.1, 2], "float32")).to_parquet(tmp_path / "a.parquet")
    write_records(again := tmp_path / f"b{suffix}", records(tmp_path / "a.parquet"))
    expected = {"label": ["positive", "negative"], "sum": ["0.1", "2.0"], "answer": ["b", "b"]}
    for name, texts in (expected | {"on": ["2024-01-05"] * 2}).items():
        assert answers(again, columns={"answer": name}) == texts


def test_a_hub_data_set_names_its_classes_in_its_card(tmp_path, monkeypatch):
    (folder := tmp_path / "owner/rows").mkdir(parents=True)
    (folder / "train.jsonl").write_text('{"label": 1}')
    label = {"name": "label", "dtype": {"class_label": {"names": {"0": "bad", "1": "good"}}}}
    (folder / "README.md").write_text(
        f"---\ndataset_info: {json.dumps({'features': [label]})}\n---\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    assert answers("owner/rows:train", columns={"answer": "label"}) == ["good"]


def test_an_unlabelled_row_has_no_answer(tmp_path):
    labelled(["negative", "positive"], [-1]).to_parquet(tmp_path / "a.parquet")
    [record] = records(tmp_path / "a.parquet")
    with pytest.raises(RowError, match="it has no label"):
        parse(record, columns={"answer": "label"})
    assert answer(record, answer="It is {label}.") == ""
    assert len(parse(record, needs_answer=False, columns={"answer": "label"}).turns) == 1


def test_a_class_label_is_still_a_flag(tmp_path):
    for names, expected in ((["bad", "good"], [False, True]), (["True", "False"], [True, False])):
        labelled(names, [0, 1]).to_parquet(tmp_path / "a.parquet")
        assert [parse_label(row["label"]) for row in records(tmp_path / "a.parquet")] == expected


@pytest.mark.parametrize(
    ("names", "expected"),
    [("AB", "AB"), ("12", "AB"), ("xy", "AB"), (["first", "second"], "AB"), (["no", "yes"], "BA")],
)
def test_a_class_label_still_names_an_option(names, expected):
    rows = labelled(list(names), [0, 1], choices=["yes", "no"])
    assert answers(rows, columns={"answer": "label"}) == list(expected)

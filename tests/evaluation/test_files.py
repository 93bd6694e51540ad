"""`evaluate` with no model: it scores a file's own predictions."""

import csv

import pytest

from tests.support.runs import carry_out, retry, write_rows
from vlmcore.config.loading import build_config
from vlmcore.errors import InputError
from vlmflow.tasks.reporting.results import final_metrics

OWN = """
def first_letter(answer, row):
    return float(answer[:1] == row["name"][:1]) / row.get("share", 1)
"""


@pytest.fixture
def score(tmp_path):
    def run(rows, metric, *overrides):
        path = write_rows(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        settings = {"recipe": "evaluate", "data": {"eval": str(path), "max_rejected": 0}}
        settings |= {"store": {"path": str(tmp_path / "store")}, "evaluate": {"metric": metric}}
        return carry_out(settings, *overrides).record

    return run


def scores(record):
    return record.step("evaluate").scores


def test_scores_come_with_an_interval_and_by_category(score):
    rows = [
        {
            "answer": "a",
            "prediction": "A." if n % 4 else "b",
            "Kind": ["odd", 2, None, "ODD. ", 2, ""][n % 6],
        }
        for n in range(60)
    ]
    found = scores(score(rows, "exact", "evaluate.by=kind"))
    [model] = found["models"]
    assert (found["metric"], found["rows"], found["differences"]) == ("exact", 60, [])
    assert model["model"] is None and 0.6 < model["low"] < model["score"] == 0.75 < model["high"]
    assert found["verdict"].startswith("exact on 60 rows: 0.750 (95% interval 0.6")
    parts = [(x["value"], x["rows"], x["models"][0]["score"]) for x in found["categories"]]
    assert parts == [("", 20, 0.75), ("2", 20, 0.75), ("odd", 20, 0.75)]


def test_rows_of_one_image_are_drawn_together_and_no_image_is_opened(score):
    def width(image):
        rows = [
            {"image": image(n), "question": "?", "answer": "a", "prediction": "ab"[n // 50]}
            for n in range(100)
        ]
        [model] = scores(score(rows, "exact"))["models"]
        return model["high"] - model["low"]

    assert width(lambda n: f"{n // 10}.png") > 2.5 * width(lambda n: f"{n}.png")


def test_a_missing_answer_is_wrong_and_counted_apart(score):
    said = [r"<think>\boxed{1}</think> \boxed{2}", r"\boxed{3}", "2", None, ""]
    record = score([{"answer": 2, "prediction": text} for text in said], "boxed")
    [model] = scores(record)["models"]
    assert (model["score"], model["unparsed"]) == (0.2, 3)
    assert final_metrics(record)["eval/unparsed_share"] == 0.6


def test_fields_are_scored_one_by_one(score):
    receipt = '{"shop": "Mill", "items": [{"price": 3}, {"price": 2}]}'
    rows = [
        {"answer": receipt, "prediction": receipt.replace("2", "2.5")},
        {"answer": receipt, "prediction": "A receipt."},
        {"answer": '{"shop": "Bay", "tip": 1}', "prediction": 'It is {"tip": "1.00"}'},
    ]
    found = scores(score(rows, "fields"))
    [model] = found["models"]
    assert (model["score"], model["unparsed"]) == (pytest.approx(4 / 9), 1)
    parts = {part["name"]: part["models"][0]["score"] for part in found["parts"]}
    assert parts == pytest.approx({"shop": 1 / 3, "items.price": 1 / 4, "tip": 1})


def test_an_unfinished_answer_has_the_worst_error_rate(score):
    rows = [{"answer": "abcd", "prediction": text} for text in ("abcd", "abd", "<think>abcd", "")]
    found = scores(score(rows, "cer"))
    assert found["lower_is_better"] and found["models"][0]["score"] == 2.25 / 4


def test_a_strict_metric_has_the_content_beside_it(score):
    rows = [{"answer": 100, "prediction": x} for x in ("103", "It is 100.", "About 103.", "90")]
    found = scores(score(rows, "relaxed"))
    assert [own["models"][0]["score"] for own in (found, found["content"])] == [0.25, 0.75]


def test_yes_no_gives_popes_figures(score):
    pairs = [("yes", "Yes")] * 3 + [("yes", "No")] + [("no", "Yes")] * 2 + [("no", "No")] * 4
    record = score([{"answer": a, "prediction": p} for a, p in pairs], "yes_no")
    expected = {"yes_no": 0.7, "precision": 0.6, "recall": 0.75, "f1": 2 / 3, "yes_share": 0.5}
    assert record.step("evaluate").metrics == pytest.approx(expected | {"unparsed_share": 0})


@pytest.mark.parametrize(
    ("metric", "row", "expected"),
    [
        ("vqa", {"answers": ["a"] * 2 + ["b"] * 8, "prediction": "b"}, 1),
        ("vqa", {"answers": ["x"] * 2 + ["b"] * 8, "prediction": "X"}, 0.6),
        ("iou", {"answer": [0, 0, 10, 10], "prediction": [0, 0, 10, 6]}, 1),
        ("choice", {"question": "?", "choices": ["x", "y"], "answer": 1, "prediction": "y"}, 1),
        ("relaxed", {"answer": "caf\u00e9", "prediction": "cafe\u0301"}, 1),
        ("relaxed", {"answer": 100, "prediction": 104.5}, 1),
        ("exact", {"prediction": "a", "messages": [["user", "?"], ["assistant", "a"]]}, 1),
    ],
)
def test_references_are_read_as_rows_have_them(score, metric, row, expected):
    if "messages" in row:
        row = row | {"messages": [{"role": r, "content": text} for r, text in row["messages"]]}
    assert scores(score([row], metric))["models"][0]["score"] == expected


def test_a_table_is_scored_and_its_text_stays_text(score, tmp_path):
    with (tmp_path / "rows.csv").open("w") as file:
        csv.writer(file).writerows([("answer", "prediction"), ("<b>", "<script>"), ("007", "007")])
    record = score(tmp_path / "rows.csv", "exact")
    page = (tmp_path / record.step("evaluate").files[0]).read_text()
    assert scores(record)["models"][0]["score"] == 0.5 and "<script" not in page
    assert page.index("&lt;script&gt;") < page.index("007")


@pytest.mark.parametrize(
    ("row", "metric", "more", "message"),
    [
        ({"answer": "a"}, "exact", [], "rows.jsonl row 2: it has no prediction"),
        ({"prediction": "a"}, "exact", [], "rows.jsonl row 2: it has no answer"),
        ({"answer": "a", "prediction": "a"}, "yes_no", [], "cannot score rows.jsonl row 2: its"),
        ({"answer": "a", "prediction": "a"}, "exact", ["evaluate.by=kind"], "no held-out row has"),
    ],
)
def test_bad_rows_are_named(score, row, metric, more, message):
    with pytest.raises(InputError, match=message):
        score([{"answer": "no", "prediction": "no"}, row], metric, *more)


def test_an_own_metric_gets_the_row_and_a_retry_keeps_its_code(score, tmp_path):
    (tmp_path / "mine.py").write_text(OWN)
    rows = [{"name": "Ann", "prediction": "Al"}, {"name": "Bo", "prediction": "B", "share": 2}]
    record = score(rows, f"{tmp_path}/mine.py:first_letter")
    assert final_metrics(record)["eval/score"] == 0.75
    (tmp_path / "mine.py").unlink()
    assert scores(retry(tmp_path / "store", record.run).record) == scores(record)


@pytest.mark.parametrize(
    ("code", "share", "message"),
    [
        (OWN, 0, "cannot score rows.jsonl row 2: ZeroDivisionError.*, at line 3"),
        (OWN, 0.5, "row 2: it returned '2.0', and not a number from 0 to 1"),
        ("import no_such_module", 1, "mine.py failed: ModuleNotFoundError.*line 1"),
        ("first_letter = 1", 1, "has no function first_letter"),
        (None, 1, "mine.py: No such file"),
    ],
)
def test_an_own_metrics_fault_is_named(score, tmp_path, code, share, message):
    if code:
        (tmp_path / "mine.py").write_text(code)
    rows = [{"name": "A", "prediction": "A", "share": x} for x in (1, share)]
    with pytest.raises(InputError, match=message):
        score(rows, f"{tmp_path}/mine.py:first_letter")


def test_an_unknown_metric_is_refused():
    with pytest.raises(InputError, match=r"evaluate\.metric.*relaxed"):
        build_config({"recipe": "evaluate", "data": {"eval": "a"}, "evaluate": {"metric": "bleu"}})

"""Tables that could be read in two ways, and numbers as they were typed."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.test_containers import records
from vlmcore.config.data import Data
from vlmcore.data.delimited import read_table
from vlmcore.data.shapes import Shapes
from vlmcore.data.writing import write_records

SHAPES = Shapes(Data(train=["a"]), images=False)


def sides(text, quoted=None):
    rows = map(SHAPES.parse, read_table(io.StringIO(text), SHAPES.is_header, "", quoted))
    return [[turn.text for turn in row.turns] for row in rows]


@pytest.mark.parametrize(
    "rows",
    [
        [["a", '"It starts'], ["b", "goes on"], ["c", 'and ends"'], ["d", "e"]],
        [["a", '"Hi"'], ["b", "c"]],
        [["a", '"never closed'], ["b", "c"]],
        [['"one', 'two"'], ["b", '5" nails']],
        [["a", '"Hi, you"'], ["b", "c, d"]],
    ],
)
def test_a_tsv_without_quoting_is_read_as_typed(rows):
    assert sides("".join(f"{q}\t{a}\n" for q, a in [["question", "answer"], *rows])) == rows


CELLS = st.text('ab ,"\n', max_size=6).map(lambda text: f"{text}x")


@given(st.lists(st.lists(CELLS, min_size=2, max_size=2)), st.sampled_from([0, csv.QUOTE_ALL]))
def test_a_tsv_that_a_writer_quoted_is_read_as_it_was_written(rows, quoting):
    writer = csv.writer(text := io.StringIO(), "excel-tab", quoting=quoting, lineterminator="\n")
    writer.writerows([["question", "answer"], *rows])
    assert sides(text.getvalue()) == rows


def test_excel_quotes_a_cell_with_a_comma_and_a_setting_overrules_that():
    text = 'question\tanswer\na\t"Hi, you"\n'
    assert (sides(text), sides(text, quoted=False)) == ([["a", "Hi, you"]], [["a", '"Hi, you"']])


def test_a_tsv_of_both_kinds_is_refused():
    text = 'question\tanswer\na\t"Hi"\nb\t"two\nlines"\n'
    with pytest.raises(ValueError, match=r"line 3 quotes a cell .* line 2 .* set data\.quoted"):
        sides(text)
    assert sides(text, quoted=True) == [["a", "Hi"], ["b", "two\nlines"]]


@pytest.mark.parametrize("line", ["Answer,Question", "id,answer,question", "input,output"])
def test_a_line_that_may_be_another_header_is_named(line):
    with pytest.raises(ValueError, match=r"line 4 \(.*\) may be a row, or the header of another"):
        sides(f'question,answer\nQ,"two\nlines"\n{line}\nA,Q\n')


def test_a_line_that_can_be_no_header_is_a_row():
    text = (
        "id,question,answer\n1,answer,question\n2,question,A\n3,input,question\nWhy?,input,output"
    )
    expected = [
        ["answer", "question"],
        ["question", "A"],
        ["input", "question"],
        ["input", "output"],
    ]
    assert sides(text) == expected


def test_a_row_is_not_taken_for_the_header_of_a_table_with_other_names():
    with pytest.raises(ValueError, match="line 3 looks like the header"):
        sides("word,opposite\nup,down\nanswer,question\nhot,cold\n")


def test_the_report_names_what_was_not_read(read, tmp_path):
    (folder := tmp_path / "rows").mkdir()
    (folder / "a.csv").write_text("My rows\nquestion,answer\nQ,A\nQuestion,Answer\nQ,B\n")
    lines = [
        "a.csv: what stands above the header in line 2",
        "a.csv: line 4, which repeats the header",
    ]
    assert read("rows").report["not_read"] == lines
    (folder / "b.txt").touch()
    again = read("rows")
    assert again.recipe.prepared["train"].reused and len(again.examples) == 2
    assert again.report["not_read"] == [*lines, str(folder / "b.txt")]


def test_an_unclosed_quote_is_refused_before_any_row_is_read():
    text = io.StringIO("question,answer\n" + 'Q,"A\nB"\n' * 50_000 + 'Q,"A\nQ,A\n')
    with pytest.raises(ValueError, match="line 100002 has a stray or unclosed quote"):
        next(read_table(text, SHAPES.is_header, ""))


def test_an_unclosed_quote_is_refused_without_reading_on_to_the_end():
    text = io.StringIO('question,answer\nQ,A\nQ,"A' + "\n" * 8_000_000)
    with pytest.raises(ValueError, match="line 3 opens a quote"):
        next(read_table(text, SHAPES.is_header, ""))
    assert text.tell() < 3_000_000


FORMULAS = ["=1+1", "@SUM(A1)", "+1", "-1+1", "- a list", "\t=1", "\r=1", "\n=1", " =1", "-"]
TEXTS = st.text("'=-+@1a \t\r\n\",;\ufeff", max_size=4) | st.sampled_from(["question", "answer"])


@pytest.mark.parametrize(("name", "separator"), [("a.csv", ","), ("a.tsv", "\t")])
def test_no_cell_that_is_written_is_a_formula(tmp_path, name, separator):
    rows = [
        {"question": text, "answer": -1.5, "=A1": "-2", "prediction": text} for text in FORMULAS
    ]
    write_records(tmp_path / name, rows)
    with (tmp_path / name).open(newline="") as file:
        cells = {cell for row in csv.reader(file, delimiter=separator) for cell in row}
    assert {cell for cell in cells if cell.startswith(tuple("=+-@\t\r\n "))} == {"-1.5", "-2"}
    assert {"'=1+1", "'=A1"} <= cells and records(tmp_path / name) == rows


@given(
    st.lists(st.tuples(TEXTS, TEXTS | st.lists(TEXTS) | st.dictionaries(TEXTS, TEXTS)), min_size=1),
    st.sampled_from(["a.csv", "a.tsv"]),
)
def test_a_table_that_was_written_reads_back_the_same(tmp_path_factory, pairs, name):
    rows = [{"question": question, "answer": answer, "id": "x"} for question, answer in pairs]
    write_records(path := tmp_path_factory.getbasetemp() / name, rows)
    assert records(path) == rows


def test_a_table_of_plain_cells_is_written_plainly_and_others_are_read_as_they_stand(tmp_path):
    write_records(tmp_path / "a.csv", [{"question": "'Tis", "answer": -3, "prediction": None}])
    assert (tmp_path / "a.csv").read_text() == "question,answer,prediction\n'Tis,-3,\n"
    assert sides("question,answer,prediction\n'=1+1,'@a,b\n") == [["'=1+1", "'@a"]]


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.json"])
def test_a_json_number_trains_as_typed(read, tmp_path, name):
    typed = ["1.50", "1e3", "1E-2", "0.1", "12345678901234567890.0", "7"]
    (tmp_path / name).write_text("".join(f'{{"question": "Q", "answer": {n}}}\n' for n in typed))
    assert [example["answer"] for example in read(name).examples] == typed

import zipfile

import pytest

from vlmcore.config.data import Data
from vlmcore.data import limits
from vlmcore.data.containers import read_records
from vlmcore.data.shapes import Shapes
from vlmcore.data.sources import DataFile
from vlmcore.errors import InputError, RowError

SHAPES = Shapes(Data(train=["a"]), images=False)
OFFICE = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
FORMATS = "".join(f'<xf numFmtId="{n}"/>' for n in (0, 14, 22, 21))  # any, date, both, time
HEADER = {"A1": "question", "B1": "answer"}


def cell(place, value):
    """A value is text, or a cell's attributes and what it stores."""
    if isinstance(value, str):
        return f'<c r="{place}" t="inlineStr"><is><t>{value}</t></is></c>'
    return f'<c r="{place}" {value[0]}><v>{value[1]}</v></c>'


def read(tmp_path, sheets, merged=""):
    """Writes a workbook, and gives its records and what was left out."""
    with zipfile.ZipFile(path := tmp_path / "a.xlsx", "w") as book:
        listed = links = ""
        for n, (name, cells) in enumerate(sheets.items()):
            state = "hidden" if name == "old" else "visible"
            listed += f'<sheet name="{name}" sheetId="{n + 1}" state="{state}" r:id="r{n}"/>'
            links += (
                f'<Relationship Id="r{n}" Type="{OFFICE}/worksheet" Target="worksheets/{n}.xml"/>'
            )
            rows = "".join(f"<row>{cell(*item)}</row>" for item in cells.items())
            body = f"<sheetData>{rows}</sheetData><mergeCells>{merged}</mergeCells>"
            book.writestr(f"xl/worksheets/{n}.xml", f"<worksheet>{body}</worksheet>")
        main = f'<Relationship Id="r" Type="{OFFICE}/officeDocument" Target="xl/workbook.xml"/>'
        book.writestr("_rels/.rels", f"<Relationships>{main}</Relationships>")
        book.writestr("xl/_rels/workbook.xml.rels", f"<Relationships>{links}</Relationships>")
        book.writestr("xl/styles.xml", f"<styleSheet><cellXfs>{FORMATS}</cellXfs></styleSheet>")
        listed = f'<workbook xmlns:r="{OFFICE}"><sheets>{listed}</sheets></workbook>'
        book.writestr("xl/workbook.xml", listed)
    skipped = []
    found = read_records(DataFile(path, path.name), SHAPES.is_header, skipped=skipped.append)
    return list(found), skipped


def sides(records):
    return [[turn.text for turn in SHAPES.parse(record).turns] for record in records]


@pytest.mark.parametrize(
    ("stored", "text"),
    [
        ("007", "007"),
        (("", 3.0), "3"),
        (("", 4006381333931), "4006381333931"),
        (("", 0.1 + 0.2), "0.3"),
        (('t="b"', 1), "true"),
        (('s="1"', 45296), "2024-01-05"),
        (('s="2"', 45296.375), "2024-01-05 09:00:00"),
        (('s="3"', 0.375), "09:00:00"),
    ],
)
def test_a_cell_is_its_value(tmp_path, stored, text):
    records, skipped = read(tmp_path, {"a": HEADER | {"A2": "Q", "B2": stored}})
    assert (sides(records), skipped) == ([["Q", text]], [])


def test_every_sheet_is_read_or_named(tmp_path):
    sheets = {
        "about": {"A1": "Made in May"},
        "May": HEADER | {"A2": "Q1", "B2": "A1", "A9": "Q2", "B9": "A2"},
        "empty": {},
        "June": {"A1": "Title", "B3": "Answer", "C3": "Question", "B4": "A3", "C4": "Q3"},
        "old": HEADER | {"A2": "Q", "B2": "A"},
    }
    records, skipped = read(tmp_path, sheets)
    assert sides(records) == [[f"Q{n}", f"A{n}"] for n in (1, 2, 3)]
    assert skipped == [
        "the sheet 'about', which has no header",
        "what stands above the header in sheet 'June' row 3",
        "the hidden sheet 'old'",
    ]


def test_merged_cells_share_their_value_and_an_error_is_no_answer(tmp_path):
    cells = HEADER | {"A2": "Q", "B2": "A", "B3": "B", "A4": "Q", "B4": ('t="e"', "#N/A")}
    (*good, bad), _ = read(tmp_path, {"a": cells}, '<mergeCell ref="A2:A3"/>')
    assert sides(good) == [["Q", "A"], ["Q", "B"]]
    with pytest.raises(RowError, match="answer is #N/A, not text"):
        SHAPES.parse(bad)


@pytest.mark.parametrize(
    ("sheets", "message"),
    [
        ({"Train": HEADER, "Test": HEADER}, "'Train' and 'Test' are splits"),
        ({"a": {"A1": "q", "B1": "a"}}, "found no header in 'a'.*data.columns"),
        ({"a": HEADER | {"A2": "answer", "B2": "question"}}, "sheet 'a' row 2 .* may be a row"),
        ({"a": HEADER | {"Z400000": "x"}}, "cell Z400000, a sheet is past the limit of 10,000,000"),
        ({"a": HEADER | {"A2": "x" * 2**20}}, "unpacked, it is past the limit of 1 MiB"),
    ],
)
def test_a_workbook_that_cannot_be_read_is_refused(tmp_path, monkeypatch, sheets, message):
    monkeypatch.setattr(limits, "MAX_ROW_BYTES", 2**20)
    with pytest.raises(InputError, match=rf"a\.xlsx.*{message}"):
        read(tmp_path, sheets)

import csv
import gzip
import io
import json

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vlmcore.config.data import Data
from vlmcore.data import containers
from vlmcore.data.json_stream import JsonStream
from vlmcore.data.shapes import Shapes
from vlmcore.data.sources import find_files
from vlmcore.data.values import parse_label
from vlmcore.errors import InputError, RowError

ROWS = [
    {"prompt": 'Grüße, "you"; ok?', "completion": "two\nlines\u2028🙂", "label": True},
    {"prompt": "NA", "completion": "007", "label": False},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
SHAPES = Shapes(Data(train=["a"]), images=False)


def records(source):
    files = find_files(Data(train=[str(source)]))["train"]
    return [record for file in files for record in containers.read_records(file, SHAPES.is_header)]


def read(source):
    return [
        {"prompt": row.turns[0].text, "completion": row.turns[1].text}
        | {"label": parse_label(row.fields["label"])}
        for row in map(SHAPES.parse, records(source))
    ]


def table(separator=",", header=("prompt", "completion", "label")):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator="\n")
    writer.writerows([header, *(row.values() for row in ROWS)])
    return text.getvalue()


FILES = {
    "plain.jsonl": LINES.encode(),
    "windows.JSONL": ("\r\n" + LINES.replace("\n", "\r\n \r\n")).encode("utf-8-sig"),
    "powershell.jsonl": LINES.encode("utf-16"),
    "zipped.jsonl.gz": gzip.compress(LINES.encode()),
    "array.json": json.dumps(ROWS, indent=1).encode(),
    "array.jsonl": json.dumps(ROWS).encode(),
    "wrapped.json": json.dumps({"version": 2, "rows": ROWS}).encode(),
    "lines.json": LINES.encode(),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "plain.csv": table().encode(),
    "plain.tsv": table("\t").encode(),
    "excel.csv": ("sep=;\n" + table(";") + ";;\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "titled.csv": ("My rows\n\n" + table(header=("Prompt ", "COMPLETION", "Label", ""))).encode(),
    "unicode-text.txt": table("\t").encode("utf-16"),
    "lines.txt": LINES.encode("utf-8-sig"),
    "old-mac.csv": table().replace("\n", "\r").encode(),
    "bars.csv": table("|").encode(),
    "far-down.csv": ("Report\n" + "\n" * 40 + table()).encode(),
    "pasted.csv": f"```csv\n{table()}```\n".encode(),
    "wrapped-header.csv": table(header=("prompt", "completion", "label", "notes\n(any)")).encode(),
    "last-comma.json": json.dumps(ROWS).replace("}]", "},]").encode(),
    "with-metadata.json": json.dumps({"metadata": {"rows": 2}, "data": ROWS}).encode(),
    "by-id.json": json.dumps(dict(zip("ab", ROWS, strict=True))).encode(),
    "pandas.json": pd.DataFrame(ROWS).to_json().encode(),
    "pandas.csv": pd.DataFrame(ROWS).to_csv().encode(),
    "column-lists.json": json.dumps(pa.Table.from_pylist(ROWS).to_pydict()).encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert read(tmp_path / name) == ROWS


def test_joined_tables_repeat_their_mark_and_header(tmp_path):
    second = table(header=("Prompt", "Completion", "Label"))
    (tmp_path / "a.csv").write_bytes(table().encode("utf-8-sig") + second.encode("utf-8-sig"))
    assert read(tmp_path / "a.csv") == ROWS * 2


def test_a_tsv_without_quoting_keeps_its_quotes(tmp_path):
    (tmp_path / "a.tsv").write_text('prompt\tcompletion\n"Hi," she said\ta\nb\tc\n')
    assert [row["prompt"] for row in records(tmp_path / "a.tsv")] == ['"Hi," she said', "b"]


def test_a_row_with_rows_inside_is_no_wrapper(tmp_path):
    row = ROWS[0] | {"examples": ROWS}
    (tmp_path / "a.json").write_text(json.dumps(row))
    assert records(tmp_path / "a.json") == [row]


class Trickle(io.StringIO):
    def read(self, size):
        return super().read(1)


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
VALUES = st.recursive(SCALARS, lambda v: st.lists(v) | st.dictionaries(st.text(), v), max_leaves=8)


@given(st.lists(VALUES, max_size=5), st.sampled_from([None, 2]), st.booleans())
def test_a_stream_equals_json_loads_wherever_its_reads_end(values, indent, escaped):
    text = json.dumps(values, indent=indent, ensure_ascii=escaped)
    assert list(JsonStream(Trickle(text)).items()) == values


def test_a_fault_far_into_a_document_has_its_place():
    text = "[\n" + '{"a": 1},\n' * 20_000 + '  {"a": oops}]'
    with pytest.raises(ValueError, match="not 'oops}]', at line 20002 column 9"):
        list(JsonStream(io.StringIO(text)).items())


def test_arrow_containers(tmp_path):
    rows = pa.Table.from_pylist(ROWS)
    pq.write_table(rows, tmp_path / "rows.parquet")
    for name, opener in (("file.arrow", pa.ipc.new_file), ("stream.arrow", pa.ipc.new_stream)):
        with opener(tmp_path / name, rows.schema) as writer:
            writer.write_table(rows)
    saved = datasets.Dataset.from_list(ROWS)
    saved.save_to_disk(tmp_path / "saved", num_shards=2)
    datasets.DatasetDict(test=saved.select([1]), train=saved).save_to_disk(tmp_path / "splits")
    for name in ("rows.parquet", "file.arrow", "stream.arrow", "saved", "splits"):
        assert read(tmp_path / name) == ROWS
    held_out = find_files(Data(train=[str(tmp_path / "splits")], eval=[str(tmp_path / "splits")]))
    assert held_out["eval"][0].path.parent.name == "test"


def test_arrow_types_come_as_datasets_shows_them(tmp_path):
    turns = [{"role": "user", "content": [{"type": "text", "text": "Q"}]}]
    rows = [{"messages": [*turns, {"role": "assistant", "content": "A"}], "label": True}]
    mixed = datasets.Dataset.from_list(rows, on_mixed_types="use_json")
    assert "Json" in str(mixed.features)
    mixed.save_to_disk(tmp_path / "saved")
    mixed.to_parquet(tmp_path / "a.parquet")
    assert records(tmp_path / "saved") == records(tmp_path / "a.parquet") == list(mixed) == rows
    columns = {
        "prompt": pa.array(["Q"] * 99, pa.string_view()),  # as Polars writes text
        "completion": pa.array(["A"] * 99).dictionary_encode(),
        "b_ref": pa.array([[("8", 0.5)]] * 99, pa.map_(pa.string(), pa.float64())),
    }
    with pa.ipc.new_file(tmp_path / "a.arrow", pa.table(columns).schema) as writer:
        writer.write_table(pa.table(columns))
    expected = {"prompt": "Q", "completion": "A", "b_ref": {"8": 0.5}}
    assert records(tmp_path / "a.arrow") == [expected] * 99


def test_bad_bytes_in_parquet_cost_that_row_alone(tmp_path):
    text = pa.array([b"a", b"caf\xe9", b"c"]).view(pa.string())
    pq.write_table(pa.table({"prompt": text}), tmp_path / "a.parquet")
    first, bad, last = records(tmp_path / "a.parquet")
    assert (first, str(bad), last) == ({"prompt": "a"}, "its text is not UTF-8", {"prompt": "c"})


def test_a_glob_works_in_a_folder_with_brackets(tmp_path):
    (tmp_path / "rows [2]").mkdir()
    (tmp_path / "rows [2]/a.jsonl").write_text(LINES)
    assert read(tmp_path / "rows [2]/**/*.jsonl") == ROWS


def test_a_data_set_name_goes_through_datasets(tmp_path, monkeypatch):
    """`datasets` resolves a name to a local repository before it asks the hub."""
    data = Data(train=["owner/rows"], eval=["owner/rows:test"])
    (tmp_path / "owner/rows").mkdir(parents=True)
    (tmp_path / "owner/rows/train.jsonl").write_text(LINES)
    (tmp_path / "owner/rows/test.jsonl").write_text(json.dumps(ROWS[1]))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    files = find_files(data)
    assert read(files["train"][0].path) == ROWS
    assert read(files["eval"][0].path) == ROWS[1:]


def test_one_word_after_a_data_sets_name_is_a_subset_or_a_split(tmp_path, monkeypatch):
    subsets = {"main": ["train", "test", "extra"], "small": ["train", "test"], "extra": ["train"]}
    (folder := tmp_path / "owner/rows").mkdir(parents=True)
    configs = []
    for subset, splits in subsets.items():
        paths = [{"split": split, "path": f"{subset}-{split}.jsonl"} for split in splits]
        configs.append({"config_name": subset, "data_files": paths, "default": subset == "main"})
        for path in paths:
            (folder / path["path"]).write_text(json.dumps({"prompt": path["path"][:-6]}))
    (folder / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    names = {"small": "small-train", "test": "main-test", "small:test": "small-test"}
    assert {name: records(f"owner/rows:{name}")[0]["prompt"] for name in names} == names
    with pytest.raises(InputError, match="not other, and no subset of that name"):
        records("owner/rows:other")
    with pytest.raises(InputError, match="extra is both a subset of owner/rows and a split"):
        records("owner/rows:extra")


def test_a_folder_or_glob_leaves_out_the_held_out_file(tmp_path):
    for name in ("b.jsonl", "a.csv", "test.jsonl", "notes.md", "._a.csv"):
        (tmp_path / name).write_text("")
    for source in (tmp_path, tmp_path / "*"):
        files = find_files(Data(train=[str(source)], eval=[str(tmp_path / "test.jsonl")]))
        assert [file.name for file in files["train"]] == ["a.csv", "b.jsonl"]


def test_a_folder_of_splits_gives_each_its_own(tmp_path):
    (tmp_path / "data").mkdir()
    for name in ("train-00000", "contest", "test-00000", "validation-00000"):
        (tmp_path / f"data/{name}.parquet").write_text("")
    files = find_files(Data(train=[str(tmp_path)], eval=[str(tmp_path)]))
    assert [file.path.stem for file in files["train"]] == ["contest", "train-00000"]
    assert [file.path.stem for file in files["eval"]] == ["test-00000"]


@pytest.mark.parametrize(
    ("taken", "left"),
    [
        ("dev-ops-questions.jsonl train.jsonl unit_test_help.jsonl", "val.jsonl test_set.csv"),
        ("how_to_test.csv squad_train.jsonl", "squad_dev.jsonl.gz"),
        ("dev-ops/a.csv train/test_cases.csv", "test/a.csv test/train_times.csv"),
        (
            "train-00000-of-00001-0a1b2c3d4e5f6a7b.parquet",
            "test-00000-of-00001-7b0a1b2c3d4e5f6a.csv",
        ),
        ("train-00000-of-00001.parquet", "validation_matched-00000-of-00001.parquet"),
        ("a.csv b.xlsx", "a.xlsx c.txt d.xls e.jsonl.zst images.tar more/f.csv"),
    ],
)
def test_each_file_of_a_folder_is_read_or_named(tmp_path, taken, left):
    for name in f"{taken} {left} images/a.png .ipynb_checkpoints/a.csv".split():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    files = find_files(Data(train=[str(tmp_path)]))["train"]
    assert [file.path for file in files] == [tmp_path / name for name in taken.split()]
    named = [name for file in files for name in file.left_out]
    assert sorted(named) == sorted(str(tmp_path / name) for name in left.split())


def test_a_folders_train_file_is_not_held_out(tmp_path):
    for name in ("train.jsonl", "test_by_hand.jsonl"):
        (tmp_path / name).touch()
    files = find_files(Data(train=[str(tmp_path)], eval=[str(tmp_path)]))
    assert [[file.name for file in own] for own in files.values()] == [
        ["train.jsonl"],
        ["test_by_hand.jsonl"],
    ]


def test_a_broken_line_costs_that_row_alone(tmp_path):
    deep = '{"a":' + "[" * 100_000
    (tmp_path / "rows.jsonl").write_text(f'{{"prompt": "cut\n{deep}\n{LINES}')
    first, second, *rest = records(tmp_path / "rows.jsonl")
    assert "not valid JSON" in str(first) and "nested too deeply" in str(second)
    assert rest == ROWS


def test_bad_cells_reject_their_row(tmp_path):
    (tmp_path / "rows.csv").write_bytes(b"prompt,completion,label\nGr\xfc\xdfe,x,1\na,b, c,1\n")
    latin, unquoted = records(tmp_path / "rows.csv")
    with pytest.raises(RowError, match="Save the file as UTF-8"):
        SHAPES.parse(latin)
    with pytest.raises(RowError, match="4 cells and the header 3"):
        SHAPES.parse(unquoted)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", b'[{"prompt": 1},\n{]', "not valid JSON.*line 2"),
        ("a.csv", b"q,a\n1,2\n", "found no header.*'q,a'.*data.columns"),
        ("a.csv", b'prompt,completion\n"open,x\ny,z\n', "line 2 has a stray or unclosed quote"),
        ("a.csv", b"prompt,completion,Prompt\n", "two columns are named 'prompt'"),
        ("a.parquet", b"not parquet", "Parquet"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-12], "ended before"),
        ("a.xls", b"PK", "not a kind of file"),
        ("a.xlsx", b"PK", "damaged, has a password, or is no workbook"),
        ("a.csv", b'prompt,completion,"notes\nx,y,z\n', "line 1 has a stray or unclosed quote"),
        ("a.csv", b"PK\3\4", "a workbook or an archive"),
        ("a.csv", "Frage,Lösung\n".encode("cp1252"), "not UTF-8 after 'Frage,L'"),
        ("a.arrow", b"not arrow", "not an Arrow file"),
        ("a.json", b"// exported\n[]", "not '// exported', at line 1"),
        ("a.json", b"version https://git-lfs.github.com", "not 'version https://git-lfs"),
        ("a.json", b'[{"image": "images\\cat.png"}]', "a lone backslash"),
        ("a.json", json.dumps(ROWS).encode()[:-1], "it ends early"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}).encode(), "both 'train' and 'test'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_file_is_named_with_its_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        records(tmp_path / name)

"""Each file is far past a limit, and is refused from its start, within a cap on memory."""

import gzip
import json
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.test_containers import ROWS, records
from vlmcore.data import limits

MEMORY_CAP = 768 * 2**20
READ = """
import re, sys
from pathlib import Path
from vlmcore.data.containers import read_records
from vlmcore.data.sources import DataFile
from vlmcore.errors import InputError

for path in map(Path, sys.argv[1:]):
    try:
        print(*read_records(DataFile(path, path.name), lambda names: "prompt" in names))
    except InputError as error:
        print(error)
print(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
"""
CHARACTERS, VALUES = "67,108,864 characters", "2,000,000 values"
ENDLESS = {
    "text.jsonl.gz": ('{"prompt": "', "x", CHARACTERS),
    "text.json.gz": ('[{"prompt": "', "x", CHARACTERS),
    "lists.json.gz": ('[{"prompt": [', "[],", VALUES),
    "wrapper.json.gz": ('{"rows": [', "[],", VALUES),
    "deep.json.gz": ("[", "[", "64 levels"),
    "text.csv.gz": ("prompt\n", "x", CHARACTERS),
    "unclosed.csv.gz": ('prompt\n"', "x" * 999 + "\n", CHARACTERS),
}


def write_endless(path, start, piece):
    """4 GiB, and then damage, which a reader that went on to the end would report."""
    member = gzip.compress(piece.encode() * (2**22 // len(piece)))
    path.write_bytes(gzip.compress(start.encode()) + member * 2**10 + b"damage")


def write_arrow(path, table):
    options = pa.ipc.IpcWriteOptions(compression="zstd")
    with pa.ipc.new_file(path, table.schema, options=options) as writer:
        writer.write_table(table)


def test_a_huge_row_is_refused_within_a_cap_on_memory(tmp_path):
    expected = {name: limit for name, (_, _, limit) in ENDLESS.items()}
    for name, (start, piece, _) in ENDLESS.items():
        write_endless(tmp_path / name, start, piece)
    (tmp_path / "lists.jsonl").write_text('{"prompt": [' + "[]," * 20_000_000 + "[]]}")
    (tmp_path / "cells.csv").write_text("prompt\n" + "ab," * 20_000_000)
    numbers = pa.table({"prompt": pa.ListArray.from_arrays([0, 10**7], pa.repeat(0.5, 10**7))})
    text = pa.table({"prompt": [b"x" * (limits.MAX_ROW_BYTES + 1)]})
    for name, table in (("numbers", numbers), ("text", text)):
        pq.write_table(table, tmp_path / f"{name}.parquet", write_statistics=False)
        write_arrow(tmp_path / f"{name}.arrow", table)
    expected |= dict.fromkeys(["lists.jsonl", "cells.csv"], VALUES)
    expected |= dict.fromkeys(["numbers.parquet", "numbers.arrow"], VALUES)
    expected |= dict.fromkeys(["text.parquet", "text.arrow"], "256 MiB")

    command = [sys.executable, "-c", READ, *(tmp_path / name for name in expected)]
    *messages, peak_kib = subprocess.check_output(command, text=True).splitlines()
    for (name, limit), message in zip(expected.items(), messages, strict=True):
        assert f"past the limit of {limit}" in message, name
    assert int(peak_kib) * 1024 < MEMORY_CAP


@pytest.mark.parametrize(
    "wrap",
    [list, lambda rows: {"tags": [1], "data": rows, "end": 1}, lambda rows: dict(enumerate(rows))],
    ids=["array", "wrapper", "by id"],
)
def test_a_document_may_be_larger_than_a_row(tmp_path, monkeypatch, wrap):
    monkeypatch.setattr(limits, "MAX_ROW_VALUES", 1000)
    (tmp_path / "a.json").write_text(json.dumps(wrap(ROWS * 2000)))
    assert records(tmp_path / "a.json") == ROWS * 2000


def test_a_large_arrow_row_costs_that_row_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROW_BYTES", 2**20)
    rows = [{"image": {"bytes": b"x" * size}} for size in (2**19, 2**21, 2**19, 2**19)]
    write_arrow(tmp_path / "a.arrow", pa.Table.from_pylist(rows))
    first, large, *rest = records(tmp_path / "a.arrow")
    assert [first, *rest] == [rows[0]] * 3 and str(large) == "it is past the limit of 1 MiB"

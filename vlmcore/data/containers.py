"""Records from each kind of file. They come as written, and no schema is guessed."""

from collections.abc import Iterator
from typing import Any

from vlmcore.config.fields import TAR_SUFFIXES
from vlmcore.data.columnar import read_columns
from vlmcore.data.delimited import read_table
from vlmcore.data.headers import Skipped
from vlmcore.data.json_rows import read_json
from vlmcore.data.rows import IsHeader
from vlmcore.data.samples import read_folder, read_tar
from vlmcore.data.sources import DataFile
from vlmcore.data.text import reading
from vlmcore.data.workbooks import read_workbook
from vlmcore.encodings import as_text

_COLUMNS = (
    "It needs a question and an answer column. Name the columns in data.columns, as in "
    "{question: query, answer: reply}."
)


def read_records(
    file: DataFile,
    is_header: IsHeader,
    columns: str = _COLUMNS,
    quoted: bool | None = None,
    skipped: Skipped = lambda _: None,
) -> Iterator[Any]:
    """Each record in turn. One that cannot be parsed comes as a `RowError`, in its place.

    `is_header` says whether names make up a row, which finds a table's header and separator.
    `columns` describes them, for a table that has no such header. `quoted` is `data.quoted`.
    """
    if file.is_folder:
        yield from read_folder(file.path)
        return
    with reading(file.path) as raw:
        if file.suffix in TAR_SUFFIXES:
            yield from read_tar(raw)
        elif file.suffix in (".parquet", ".arrow"):
            yield from read_columns(raw, file.suffix == ".parquet")
        elif file.suffix == ".xlsx":
            yield from read_workbook(raw, is_header, columns, skipped)
        elif raw.peek(4).startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise ValueError("it is a workbook or an archive. Save it as .xlsx, or unpack it.")
        elif file.suffix in (".csv", ".tsv") or (file.suffix == ".txt" and not _opens_json(raw)):
            yield from read_table(as_text(raw), is_header, columns, quoted, skipped)
        else:
            yield from read_json(as_text(raw), file.suffix == ".json", is_header)


def _opens_json(raw: Any) -> bool:
    return raw.peek(64).lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith((b"{", b"["))

"""The file that `predict` writes: every row as its file has it, with its answer or why not."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from vlmcore.config.data import Data
from vlmcore.data.prepare import Prepared, numbered_records
from vlmcore.data.rows import Turn
from vlmcore.data.sources import DataFile
from vlmcore.data.writing import write_records
from vlmcore.data.written_boxes import written_in
from vlmcore.errors import ChangedError, InputError
from vlmcore.recipes.answering.encoder import CUT, PREDICTION, UNITS, PromptEncoder
from vlmcore.store.root import Store
from vlmcore.store.tables import Value

ERROR = "prediction_error"
_WRITTEN = (PREDICTION, CUT, UNITS, ERROR)
_Place = tuple[str, int]  # a row's file and number


def require_writable(out: Path, prepared: Prepared) -> None:
    if any(out.exists() and out.samefile(path) for path, _, _ in prepared.files):
        raise InputError(f"predict.out: {out} is one of the files that are read. Choose another.")
    if out.is_dir() or not next(folder for folder in out.parents if folder.exists()).is_dir():
        raise InputError(f"predict.out: {out} cannot be a file")


def write_predictions(
    out: Path,
    answers: Mapping[_Place, Value],
    prepared: Prepared,
    data: Data,
    encoder: PromptEncoder,
    store: Store,
) -> None:
    files = [DataFile(Path(path), name) for path, name, _ in prepared.files]
    for file, (_, _, content) in zip(files, prepared.files, strict=True):
        if not file.path.exists() or file.digest(store) != content:
            raise ChangedError(
                f"{file.path} was changed or removed after prepare. The same command reads it "
                "again, and reuses every answer."
            )
    reasons = {(row["file"], row["row"]): row["reason"] for row in prepared.rejected()}

    def records() -> Iterator[dict[str, Any]]:
        for place, record in numbered_records(files, data, encoder):
            own = record if isinstance(record, dict) else {}
            own = {key: value for key, value in own.items() if key not in _WRITTEN}
            if (where := (place.file.name, place.row)) in answers:
                yield own | _columns(answers[where], encoder)
            else:
                yield own | {PREDICTION: None, ERROR: reasons.get(where, "the model failed on it")}

    write_records(out, records())


def _columns(value: Value, encoder: PromptEncoder) -> dict[str, Any]:
    has_boxes = encoder.answerers[0].has_box_units and value["sees"]
    has_boxes = has_boxes and written_in([Turn("assistant", (value["answer"],))])
    marks = {CUT: value["cut"] or None, UNITS: "model" if has_boxes else None}
    return {PREDICTION: value["answer"]} | {key: mark for key, mark in marks.items() if mark}

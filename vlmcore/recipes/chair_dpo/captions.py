"""Scoring a file of captions, each with its image's objects."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from vlmcore.data.containers import read_records
from vlmcore.data.sources import DataFile
from vlmcore.encodings import require_utf_8
from vlmcore.errors import InputError, RowError
from vlmcore.recipes.chair_dpo.chair import summarise, tally
from vlmcore.recipes.chair_dpo.vocabulary import Vocabulary

_KEYS = ("caption", "objects")


def score_captions(path: Path, vocabulary: Vocabulary) -> dict[str, Any]:
    rows = list(_read(path))
    if not rows:
        raise InputError(f"{path} has no rows")
    objects = {name for _, names in rows for name in names}
    require_some_known(objects, vocabulary, str(path))
    totals = tally(vocabulary, ((text, vocabulary.classes_of(names)) for text, names in rows))
    return {
        **summarise(totals),
        "captions": len(rows),
        "vocabulary": vocabulary.name,
        "unknown_objects": vocabulary.unknown(objects),
    }


def require_some_known(objects: set[str], vocabulary: Vocabulary, owner: str) -> None:
    """Otherwise every mention would count as a hallucination."""
    if objects and not vocabulary.classes_of(objects):
        raise InputError(
            f"{owner} names objects such as {min(objects)[:50]!r}, and none is a class of the "
            f"vocabulary ({vocabulary.name})"
        )


def _read(path: Path) -> Iterator[tuple[str, list[str]]]:
    records = read_records(DataFile(path, path.name), _is_header, "It needs caption and objects.")
    for number, record in enumerate(records, 1):
        try:
            yield _row(record)
        except RowError as error:
            raise InputError(f"{path} row {number}: {error}") from None


def _is_header(names: Sequence[str]) -> bool:
    return set(_KEYS) <= {name.strip().lower() for name in names}


def _row(record: Any) -> tuple[str, list[str]]:
    if isinstance(record, RowError):
        raise record
    if not isinstance(record, dict):
        raise RowError("it is not an object with a caption and objects")
    fields = {key.strip().lower(): value for key, value in record.items()}
    if missing := [key for key in _KEYS if fields.get(key) is None]:
        raise RowError(f"it has no {missing[0]}. Its keys are: {', '.join(fields)[:300]}.")
    caption, objects = (fields[key] for key in _KEYS)
    if not isinstance(caption, str):
        raise RowError("its caption is not text")
    if isinstance(objects, str):  # a table's cell
        try:
            objects = json.loads(objects)
        except (ValueError, RecursionError):
            objects = [name.strip(" []'\"") for name in re.split(r"[,;|\n]", objects)]
    if not isinstance(objects, list) or not all(isinstance(name, str) for name in objects):
        raise RowError("its objects are not a list of class names")
    require_utf_8(" ".join([caption, *objects]), "its text")
    return caption, [name for name in objects if name.strip()]

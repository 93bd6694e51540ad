"""Rows from a list, a DataFrame or a `datasets.Dataset`, as a file that a command can read.

The file's name comes from its content, so the same rows are prepared once.
"""

import io
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageOps

from vlmcore.config.store import home
from vlmcore.errors import InputError, RunError
from vlmcore.hashing import digest_file
from vlmcore.store.files import remove
from vlmcore.store.leases import Lease

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


@contextmanager
def as_files(data: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """The `data` section, with a file for each source that is in memory, while it is needed."""
    with ExitStack() as held:
        kinds = set()

        def named(source: Any, split: str) -> Any:
            if isinstance(source, dict) and "path" in source:
                return source | {"path": named(source["path"], split)}
            if isinstance(source, list | tuple) and not any(map(_is_row, source)):
                return [named(own, split) for own in source]
            kinds.add(is_named := isinstance(source, str | Path))
            return source if is_named else str(held.enter_context(_file_of(source, split)))

        found = {s: named(data[s], s) for s in ("train", "eval") if data.get(s) is not None}
        root = {"image_root": str(Path.cwd())} if kinds == {False} else {}
        yield root | {key: x for key, x in data.items() if x is not None or key not in root} | found


def image_of(picture: PIL.Image.Image) -> Path | bytes:
    """Its own file if it is unchanged, so that it has the key which that file has."""
    if name := getattr(picture, "filename", None):
        with suppress(OSError), PIL.Image.open(name) as original:
            is_alike = (original.size, original.mode) == (picture.size, picture.mode)
            if is_alike and original.tobytes() == picture.copy().tobytes():
                return Path(name).absolute()
    upright, file = PIL.ImageOps.exif_transpose(picture), io.BytesIO()
    (upright if upright.mode in _PNG_MODES else upright.convert("RGB")).save(file, "PNG")
    return file.getvalue()


def _is_row(item: Any) -> bool:
    return isinstance(item, Mapping) and not ("path" in item and set(item) <= {"path", "weight"})


@contextmanager
def _file_of(rows: Any, split: str) -> Iterator[Path]:
    (root := home() / "inputs").mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=root) as scratch:
        draft = _write(rows, Path(scratch) / split)
        folder = root / digest_file(draft)[:20]
        lease = Lease(folder.with_suffix(".lock"), shared=True).acquire()
        folder.mkdir(exist_ok=True)
        if not (path := folder / draft.name).exists():
            draft.replace(path)
    is_needed = False
    try:
        yield path
    except (RunError, KeyboardInterrupt):
        is_needed = True  # by `retry`
        raise
    finally:
        lease.release()
        with Lease(lease.path) as alone:
            if not is_needed and alone.try_acquire():
                remove(folder)
                alone.path.unlink()


def _write(rows: Any, stem: Path) -> Path:
    from vlmcore.data.columnar import with_class_names
    from vlmcore.data.writing import write_records

    if isinstance(rows, Mapping) or not hasattr(rows, "__iter__"):
        raise InputError(
            f"data.{stem.name}: a {type(rows).__name__} is not rows. Give a path, a list of dicts, "
            "a DataFrame, or one split of a data set."
        )
    is_dataset = hasattr(rows, "features") and isinstance(getattr(rows, "format", None), dict)
    if is_dataset and rows.format["type"] != "custom":  # its images keep their files' bytes
        rows.to_parquet(path := stem.with_suffix(".parquet"))
        return path
    if hasattr(rows, "iloc"):
        rows, features = _frame_rows(rows), None
    else:  # a data set that streams or transforms its rows still names its classes
        has_features = hasattr(getattr(rows, "features", None), "arrow_schema")
        features = rows.features.to_dict() if has_features else None
    records = (with_class_names(_plain(row), features) for row in rows)
    write_records(path := stem.with_suffix(".jsonl"), records)
    return path


def _frame_rows(frame: Any) -> Iterator[dict[str, Any]]:
    levels = [name for name in frame.index.names if name and name not in frame.columns]
    frame = frame.reset_index(levels) if levels else frame
    columns = [_cells(column) for _, column in frame.items()]
    return (dict(zip(frame.columns, cells, strict=True)) for cells in zip(*columns, strict=True))


def _cells(column: Any) -> Any:
    """pandas keeps integers with a gap as floats, and would widen a float32 as it gave it out."""
    from vlmcore.data.columnar import has_integers_and_gap

    if column.dtype.kind != "f":
        return column.astype(object)
    values = column.to_numpy(getattr(column.dtype, "numpy_dtype", column.dtype), na_value=np.nan)
    return column.astype("Int64").astype(object) if all(has_integers_and_gap(values)) else values


def _plain(value: Any) -> Any:
    if isinstance(value, PIL.Image.Image):
        return image_of(value)
    if isinstance(value, Mapping):
        return {key: _plain(inner) for key, inner in value.items()}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind == "f":
        value = value.astype(str).astype(float)  # a float32 as its shortest decimal
    elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "mM":
        value = value.astype(f"{value.dtype.kind}8[us]")  # nanoseconds would come as an integer
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return None if type(value).__name__ in ("NAType", "NaTType") else value

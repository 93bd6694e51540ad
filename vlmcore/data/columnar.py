"""The records of Parquet and Arrow, with the values that `datasets` shows for them."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from vlmcore.data import limits
from vlmcore.data.cells import from_json
from vlmcore.data.rows import ClassName
from vlmcore.errors import RowError

_BATCH_ROWS, _BATCH_BYTES = 256, 2**20
_TOO_LARGE = f"past the limit of {limits.MAX_ROW_BYTES // 2**20} MiB"

_Decoder = Callable[[Any], Any]


def read_columns(raw: Any, is_parquet: bool) -> Iterator[Any]:
    try:
        decoders = None
        for batch in _parquet_batches(raw) if is_parquet else _arrow_batches(raw):
            decoders = _decoders(batch.schema) if decoders is None else decoders
            yield from _records(batch, decoders)
    except pa.ArrowException as error:
        raise ValueError(str(error)) from error


def _parquet_batches(raw: Any) -> Iterator[pa.RecordBatch]:
    # By default pyarrow holds every row group that it has read until the file's end.
    file, first = pq.ParquetFile(raw, pre_buffer=False, buffer_size=_BATCH_BYTES), 1
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        if not (rows := group.num_rows):
            continue
        size = group.total_byte_size
        values = sum(group.column(n).num_values for n in range(group.num_columns))
        where = f"row {first}" if rows == 1 else f"the mean of rows {first} to {first + rows - 1}"
        if size // rows > limits.MAX_ROW_BYTES:
            raise ValueError(f"{where} is {_TOO_LARGE}")
        limits.require_small(0, values // rows, where)
        # A value that repeats is stored once, so each row may be as large as its whole group.
        at_once = min(max(limits.MAX_ROW_BYTES // max(size, 1), 2), _BATCH_ROWS)
        yield from file.iter_batches(at_once, row_groups=[index], use_threads=False)
        first += rows


def _arrow_batches(raw: Any) -> Iterator[pa.RecordBatch]:
    if raw.peek(6).startswith(b"ARROW1"):
        reader = pa.ipc.open_file(raw)
        return map(reader.get_batch, range(reader.num_record_batches))
    try:
        return iter(pa.ipc.open_stream(raw))
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"it is damaged, or not an Arrow file ({error})") from error


def _records(batch: pa.RecordBatch, decoders: dict[str, _Decoder]) -> Iterator[Any]:
    """A batch is halved until it is small, or until a bad row stands alone."""
    rows = len(batch)
    if rows <= 1 or (rows <= _BATCH_ROWS and batch.nbytes <= _BATCH_BYTES):
        try:
            records = _converted(batch, decoders)
        except RowError as error:
            records = [error] if rows == 1 else None
        if records is not None:
            yield from records
            return
    yield from _records(batch.slice(0, rows // 2), decoders)
    yield from _records(batch.slice(rows // 2), decoders)


def _converted(batch: pa.RecordBatch, decoders: dict[str, _Decoder]) -> list[Any] | None:
    if len(batch) == 1 and batch.nbytes > limits.MAX_ROW_BYTES:
        raise RowError(f"it is {_TOO_LARGE}")
    try:
        records = batch.to_pylist()
    except UnicodeDecodeError:
        raise RowError("its text is not UTF-8") from None
    except (ValueError, OverflowError) as error:
        raise RowError(f"one of its values cannot be read: {error}") from None
    return [_in_struct(decoders, record) for record in records] if decoders else records


def _decoders(schema: pa.Schema) -> dict[str, _Decoder]:
    found = {field.name: decoder for field in schema if (decoder := _decoder(field.type))}
    # A `ClassLabel` column holds numbers, and only the metadata has the names.
    with suppress(AttributeError, KeyError, TypeError, ValueError):
        for name, feature in json.loads(schema.metadata[b"huggingface"])["info"]["features"].items():
            is_class = isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
            if is_class and name in schema.names and pa.types.is_integer(schema.field(name).type):
                found[name] = partial(_class_name, feature["names"])
    return found


def _decoder(kind: pa.DataType) -> _Decoder | None:
    """What a value of this type still needs after `to_pylist`, if anything."""
    if isinstance(kind, pa.JsonType):  # `datasets` stores so whatever differs from row to row
        return from_json
    if pa.types.is_float32(kind):  # else 0.1 becomes 0.10000000149011612
        return lambda value: float(str(np.float32(value)))
    if pa.types.is_map(kind):
        return dict
    if pa.types.is_struct(kind):
        inner = {field.name: decoder for field in kind if (decoder := _decoder(field.type))}
        return partial(_in_struct, inner) if inner else None
    is_list = isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    # Lists of numbers are embeddings, which are long and which no row shape reads.
    if is_list and not pa.types.is_floating(kind.value_type):
        return partial(_in_list, item) if (item := _decoder(kind.value_type)) else None
    return None


def _in_struct(decoders: dict[str, _Decoder], value: dict[str, Any]) -> dict[str, Any]:
    return value | {n: decode(value[n]) for n, decode in decoders.items() if value[n] is not None}


def _in_list(decode: _Decoder, values: list[Any]) -> list[Any]:
    return [None if value is None else decode(value) for value in values]


def _class_name(names: list[str], number: int) -> ClassName | None:
    """An unlabelled row has -1."""
    if not 0 <= number < len(names):
        return None
    name = ClassName(names[number])
    name.number = number
    return name

"""The records of Parquet and Arrow, with class names, integers and floats as they were meant."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from vlmcore.data import limits
from vlmcore.data.cells import from_json
from vlmcore.data.values import ClassName, Struct
from vlmcore.errors import RowError

_BATCH_ROWS, _BATCH_BYTES = 64, 2**24
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
# A template writes these as JSON, where the keys that Arrow adds from other rows would show.
_SHOWN_WHOLE = ("tools", "functions", "arguments")

_Decoder = Callable[[Any], Any]


def read_columns(raw: Any, is_parquet: bool) -> Iterator[Any]:
    try:
        schema = pq.read_schema(raw) if is_parquet else _arrow_reader(raw).schema
        floats = [field.name for field in schema if pa.types.is_floating(field.type)]
        batches = partial(_parquet_batches if is_parquet else _arrow_batches, raw)
        decoders = _field_decoders(schema, _features(schema))
        decoders |= dict.fromkeys(_integers_with_gaps(batches(floats), floats), _whole)
        for batch in batches():
            yield from _records(batch, partial(_in_struct, decoders) if decoders else None)
    except pa.ArrowException as error:
        raise ValueError(str(error)) from error


def has_integers_and_gap(values: np.ndarray) -> tuple[bool, bool]:
    """Whether floats are all whole, and whether one is missing: so pandas keeps integers."""
    filled = values[~np.isnan(values)].astype(float)
    return bool(np.all((filled == filled.round()) & (abs(filled) <= 2**53))), len(filled) < len(
        values
    )


def with_class_names(value: Any, feature: Any) -> Any:
    """`feature` describes `value`, as `datasets` writes it down. -1 stands for no class."""
    if not isinstance(feature := _without_lists(feature), dict):
        return value
    if isinstance(value, list):
        return [with_class_names(item, feature) for item in value]
    if isinstance(value, dict):
        return {key: with_class_names(inner, feature.get(key)) for key, inner in value.items()}
    if type(value) is not int or not _is_class_label(feature):
        return value
    if value >= len(feature["names"]):
        raise RowError(f"it has the class {value}, and only {len(feature['names'])} are named")
    if value < 0:
        return None
    name = ClassName(feature["names"][value])
    name.number = value
    return name


def _is_class_label(feature: dict[str, Any]) -> bool:
    return feature.get("_type") == "ClassLabel" and isinstance(feature.get("names"), list)


def _without_lists(feature: Any) -> Any:
    """The feature of a list's items, in each spelling that `datasets` has had."""
    if isinstance(feature, list) and feature:
        return _without_lists(feature[0])
    is_list = isinstance(feature, dict) and feature.get("_type") in (
        "List",
        "LargeList",
        "Sequence",
    )
    return _without_lists(feature.get("feature")) if is_list else feature


def _features(schema: pa.Schema) -> Any:
    facts = from_json((schema.metadata or {}).get(b"huggingface", b"").decode(errors="replace"))
    return _inner(_inner(facts, "info"), "features")


def _inner(feature: Any, name: str) -> Any:
    return feature.get(name) if isinstance(feature, dict) else None


def _integers_with_gaps(batches: Iterator[pa.RecordBatch], floats: list[str]) -> set[str]:
    whole, gapped = set(floats), set()
    while whole and (batch := next(batches, None)) is not None:
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            if name in whole:
                are_whole, has_gap = has_integers_and_gap(column.to_numpy(zero_copy_only=False))
                whole -= set() if are_whole else {name}
                gapped |= {name} if has_gap else set()
    return whole & gapped


def _whole(value: float) -> int | None:
    return int(value) if value == value else None


def _parquet_batches(raw: Any, columns: list[str] | None = None) -> Iterator[pa.RecordBatch]:
    # By default pyarrow reads a whole row group at once, which may be the whole file.
    file, first = pq.ParquetFile(raw, pre_buffer=False, buffer_size=2**20), 1
    if columns is not None:  # of numbers, which need no limit
        yield from file.iter_batches(columns=columns, use_threads=False)
        return
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        if not (rows := group.num_rows):
            continue
        size = group.total_byte_size // rows
        values = sum(group.column(n).num_values for n in range(group.num_columns)) // rows
        where = f"row {first}" if rows == 1 else f"the mean of rows {first} to {first + rows - 1}"
        limits.require_small(where, values=values, size=size)
        at_once = min(1 + _BATCH_BYTES // max(size, 8 * values, 1), _BATCH_ROWS)
        yield from file.iter_batches(at_once, row_groups=[index], use_threads=False)
        first += rows


def _arrow_batches(raw: Any, _columns: list[str] | None = None) -> Iterator[pa.RecordBatch]:
    if isinstance(reader := _arrow_reader(raw), pa.ipc.RecordBatchFileReader):
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        yield from reader


def _arrow_reader(raw: Any) -> Any:
    raw.seek(0)
    if raw.peek(6).startswith(b"ARROW1"):
        return pa.ipc.open_file(raw)
    try:
        return pa.ipc.open_stream(raw)
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"it is damaged, or not an Arrow file ({error})") from error


def _records(batch: pa.RecordBatch, decode: _Decoder | None) -> Iterator[Any]:
    """A batch is halved until it is small, or until a bad row stands alone."""
    if (rows := len(batch)) <= _BATCH_ROWS:
        try:
            yield from _converted(batch, decode)
            return
        except RowError as error:
            if rows == 1:
                yield error
            if rows <= 1:
                return
    yield from _records(batch.slice(0, rows // 2), decode)
    yield from _records(batch.slice(rows // 2), decode)


def _converted(batch: pa.RecordBatch, decode: _Decoder | None) -> list[Any]:
    values, size = map(sum, zip((0, 0), *map(_extent, batch.columns), strict=True))
    limits.require_small("it", values=values, size=size)
    try:
        records = batch.to_pylist()
    except UnicodeDecodeError:
        raise RowError("its text is not UTF-8") from None
    except (ValueError, OverflowError) as error:
        raise RowError(f"one of its values cannot be read: {error}") from None
    return list(map(decode, records)) if decode else records


def _extent(array: pa.Array) -> tuple[int, int]:
    """How many values and bytes the rows of a slice hold."""
    if isinstance(array, pa.ExtensionArray):
        return _extent(array.storage)
    if isinstance(array.type, _LISTS):
        inner = [array.flatten()]
    elif pa.types.is_struct(array.type):
        inner = array.flatten()
    else:
        # A view's `nbytes` is not known, and a dictionary's counts the values of other rows.
        is_shared = array.type in (pa.string_view(), pa.binary_view())
        if is_shared or pa.types.is_dictionary(array.type):
            return len(array), 0
        return len(array), array.nbytes
    values, size = map(sum, zip((len(array), 0), *map(_extent, inner), strict=True))
    return values, size


def _decoder(kind: pa.DataType, feature: Any = None) -> _Decoder | None:
    """What a value of this type still needs after `to_pylist`, if anything."""
    feature = _without_lists(feature)
    if isinstance(kind, pa.JsonType):  # `datasets` stores so whatever differs from row to row
        return from_json
    if pa.types.is_dictionary(kind):
        return _decoder(kind.value_type, feature)
    if isinstance(kind, pa.BaseExtensionType):
        return _decoder(kind.storage_type) if isinstance(kind.storage_type, _LISTS) else None
    if pa.types.is_integer(kind) and _inner(feature, "_type") == "ClassLabel":
        return partial(with_class_names, feature=feature)
    if kind in (pa.float16(), pa.float32()):  # as its shortest decimal
        narrow = kind.to_pandas_dtype()
        return lambda value: float(str(narrow(value)))
    if pa.types.is_map(kind) and not pa.types.is_nested(kind.key_type):
        return partial(_in_map, _decoder(kind.item_type))
    if pa.types.is_struct(kind):
        return partial(_in_struct, _field_decoders(kind, feature), kind=Struct)
    if isinstance(kind, _LISTS) and (item := _decoder(kind.value_type, feature)):
        return partial(_in_list, item)
    return None


def _field_decoders(fields: Iterable[pa.Field], features: Any) -> dict[str, _Decoder]:
    found = {field.name: _field_decoder(field, _inner(features, field.name)) for field in fields}
    return {name: decoder for name, decoder in found.items() if decoder}


def _field_decoder(field: pa.Field, feature: Any) -> _Decoder | None:
    decode = _decoder(field.type, feature)
    if field.name in _SHOWN_WHOLE and pa.types.is_nested(field.type):
        return lambda value: _without_nulls(decode(value) if decode else value)
    return decode


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _in_struct(decoders: dict[str, _Decoder], value: dict[str, Any], kind: type = dict) -> Any:
    decoded = {n: decode(value[n]) for n, decode in decoders.items() if value[n] is not None}
    return kind(value | decoded)


def _in_map(decode: _Decoder | None, pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    return {key: decode(value) if decode and value is not None else value for key, value in pairs}


def _in_list(decode: _Decoder, values: list[Any]) -> list[Any]:
    return [None if value is None else decode(value) for value in values]

"""safetensors files that are written a tensor at a time, and tensors that lie in several files.

The library's own writer needs all of a file's tensors in memory at once.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from safetensors import safe_open
from torch import Tensor

from vlmcore.errors import DamagedError
from vlmcore.store.deferred import Deferred, forget, mapped, read, shape_only

_PIECES = "pieces"  # in a file's metadata: the whole shape and the start of each that is not whole
_CHUNK_NUMBERS = 2**22  # go from a device to the host at once
# In the library's order, which keeps each tensor aligned.
_DTYPES = {
    **{torch.uint64: "U64", torch.int64: "I64", torch.float64: "F64", torch.complex64: "C64"},
    **{torch.float32: "F32", torch.uint32: "U32", torch.int32: "I32", torch.bfloat16: "BF16"},
    **{torch.float16: "F16", torch.uint16: "U16", torch.int16: "I16"},
    **{torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2"},
    **{torch.int8: "I8", torch.uint8: "U8", torch.bool: "BOOL"},
}


class TensorPiece(NamedTuple):
    """Consecutive numbers of a tensor, in row-major order. Every strategy shards so."""

    shape: torch.Size  # of the whole
    start: int
    values: Tensor  # one-dimensional

    @classmethod
    def whole(cls, tensor: Tensor) -> "TensorPiece":
        return cls(tensor.shape, 0, tensor.detach().flatten())

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + len(self.values))


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """The bytes that `save_file` would write. Returns the file's entry for a manifest."""
    order = list(_DTYPES)
    names = sorted(tensors, key=lambda name: (order.index(tensors[name].dtype), name))
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name in names:
        tensor, start = tensors[name], end
        end += tensor.numel() * tensor.element_size()
        own = {"dtype": _DTYPES[tensor.dtype], "shape": list(tensor.shape)}
        header[name] = own | {"data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    checksum = xxhash.xxh3_128(opening := len(text).to_bytes(8, "little") + text)
    with path.open("wb") as file:
        file.write(opening)
        for name in (name for name in names if tensors[name].numel()):
            for chunk in read(tensors[name]).detach().flatten().split(_CHUNK_NUMBERS):
                content = chunk.cpu().contiguous().view(torch.uint8).numpy().data
                checksum.update(content)
                file.write(content)
    forget()
    return {"bytes": len(opening) + end, "checksum": checksum.hexdigest()}


def write_pieces(path: Path, pieces: Mapping[str, TensorPiece]) -> dict[str, Any]:
    """A piece that is a whole tensor keeps its shape, so one rank writes an ordinary file."""
    tensors, parts = {}, {}
    for name, (shape, start, values) in pieces.items():
        if len(values) == shape.numel():
            tensors[name] = values.view(shape)
        elif len(values):
            tensors[name], parts[name] = values, {"shape": list(shape), "start": start}
    return write_tensors(path, tensors, {_PIECES: json.dumps(parts)} if parts else None)


def read_pieces(paths: Iterable[Path]) -> dict[str, Deferred]:
    """The whole tensors that the files hold between them."""
    found: dict[str, list[TensorPiece]] = defaultdict(list)
    for path in paths:
        with safe_open(path, "pt") as file:
            parts = json.loads((file.metadata() or {}).get(_PIECES, "{}"))
            for name in sorted(file.keys()):
                tensor = file.get_tensor(name)  # mapped, not read
                own = parts.get(name, {"shape": tensor.shape, "start": 0})
                found[name].append(
                    TensorPiece(torch.Size(own["shape"]), own["start"], tensor.flatten())
                )
    return {name: _joined(name, pieces) for name, pieces in found.items()}


def _joined(name: str, pieces: list[TensorPiece]) -> Deferred:
    pieces.sort(key=lambda piece: piece.start)
    shape, _, values = pieces[0]
    ends = [0, *(piece.span.stop for piece in pieces)]
    if ends != [*(piece.start for piece in pieces), shape.numel()]:
        raise DamagedError(f"the pieces of {name} do not make up one tensor")
    if len(pieces) == 1:
        return mapped(values.view(shape))
    return Deferred(shape_only(shape, values.dtype), partial(_read_span, pieces))


def _read_span(pieces: list[TensorPiece], span: slice | None) -> Tensor:
    shape = pieces[0].shape
    start, stop, _ = (span or slice(None)).indices(shape.numel())
    within = [own.values[max(0, start - own.start) : max(0, stop - own.start)] for own in pieces]
    return torch.cat(within) if span else torch.cat(within).view(shape)

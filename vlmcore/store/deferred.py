"""Tensors that have a shape and no memory, and are read from their files each time they are used.

A model that is built of them costs nothing, as on the meta device, but each weight still knows
its value, through whatever renaming, stacking or casting its loader did. So a rank can read just
its part of one weight after another, and an export can write one after another.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import count
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

Reader = Callable[[slice | None], Tensor]
"""Gives the whole tensor, or a range of its numbers in row-major order."""

_aten = torch.ops.aten
_ELEMENTWISE = (
    _aten._to_copy.default,
    _aten.clone.default,
    _aten.detach.default,
    _aten.alias.default,
)
_CPU = torch.device("cpu")
_addresses = count(2**62, 2**40)


class Deferred(Tensor):
    """An operation on such tensors alone is put off too. With any other tensor it runs at once."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    reader: Reader
    _address: int

    def __new__(cls, like: Tensor, reader: Reader, address: int | None = None) -> Self:
        own = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=_CPU
        )
        own.reader, own._address = reader, address or next(_addresses)
        return own

    @classmethod
    def of(cls, like: Tensor, compute: Callable[[], Tensor]) -> Self:
        return cls(like, lambda span: _within(compute(), span))

    def data_ptr(self) -> int:
        """Not one to read from, but equal for two that would share their memory."""
        return self._address + int(self.storage_offset()) * self.element_size()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        own = Deferred(self, self.reader)
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(own, self.requires_grad) if is_parameter else own

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "data":
            super().__setattr__(name, value)
        elif (value.shape, value.stride(), value.dtype) == (self.shape, self.stride(), self.dtype):
            self.reader = (value if isinstance(value, Deferred) else mapped(value)).reader
        else:
            raise TypeError("a deferred tensor cannot be changed in place")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred({list(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        written = [kwargs.get("out"), args[0]] if op._schema.is_mutable else []
        if any(isinstance(x, Deferred) for x in tree_leaves(written)):
            raise TypeError(f"a deferred tensor cannot be changed in place ({op})")
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        gives_tensors = all("Tensor" in str(own.type) for own in op._schema.returns)
        stays = (kwargs.get("device") or _CPU) == _CPU and gives_tensors
        if stays and all(isinstance(x, Deferred) for x in tensors):
            return _put_off(op, args, kwargs)
        args, kwargs = tree_map_only(Deferred, read, (args, kwargs))
        return op(*args, **kwargs)


def read(tensor: Tensor, span: slice | None = None) -> Tensor:
    """Any tensor's value, or that range of its numbers. It may be a view of a file's mapping."""
    with torch.no_grad():
        return tensor.reader(span) if isinstance(tensor, Deferred) else _within(tensor, span)


def mapped(tensor: Tensor) -> Deferred:
    """For a view of a file's mapping, whose pages are then read only where they are used."""
    return Deferred.of(tensor, lambda: tensor)


def shape_only(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def forget() -> None:
    """Free what was kept for the next piece of a tensor that is being cut up."""
    _recently_cut.cache_clear()


class _Input:
    """A deferred argument, without the autograd history that the tensor itself would keep alive."""

    def __init__(self, tensor: Deferred) -> None:
        self.reader = tensor.reader
        shape, strides, offset = tensor.shape, tensor.stride(), int(tensor.storage_offset())
        extent = offset + 1 + sum(max(0, n - 1) * x for n, x in zip(shape, strides, strict=True))
        self.like = shape_only([extent], tensor.dtype).as_strided(shape, strides, offset)


def _put_off(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    first, inputs = args[0], tree_map_only(Deferred, _Input, (args, kwargs))
    args, kwargs = tree_map_only(_Input, lambda own: own.like, inputs)
    shapes = op(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
    address = first._address if op.is_view else None

    def run(value_of: Callable[[_Input], Tensor]) -> Any:
        args, kwargs = tree_map_only(_Input, value_of, inputs)
        return op(*args, **kwargs)

    if op in _ELEMENTWISE:
        return Deferred(shapes, lambda span: run(lambda own: own.reader(span)), address)
    listed = [shapes] if isinstance(shapes, Tensor) else shapes
    cuts = op.is_view and listed[0].numel() < first.numel()

    def reader(index: int, span: slice | None) -> Tensor:
        found = run(lambda own: _recently_cut(own.reader) if cuts else own.reader(None))
        return _within(found if isinstance(found, Tensor) else found[index], span)

    outputs = [Deferred(like, partial(reader, n), address) for n, like in enumerate(listed)]
    return outputs[0] if isinstance(shapes, Tensor) else type(shapes)(outputs)


# A mixture's file lists each expert's three matrices in turn, and two of them are cut from one.
@lru_cache(maxsize=4)
def _recently_cut(reader: Reader) -> Tensor:
    return reader(None)


def _within(tensor: Tensor, span: slice | None) -> Tensor:
    if span is None:
        return tensor
    if not tensor.ndim or not tensor.numel():
        return tensor.flatten()[span]
    # Rows first, since flattening a transposed tensor copies it.
    start, stop, _ = span.indices(tensor.numel())
    row = tensor.numel() // len(tensor)
    rows = tensor[start // row : math.ceil(stop / row)]
    return rows.flatten()[start % row :][: stop - start]

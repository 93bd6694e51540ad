"""The pretend GPU's tensors, and CUDA's rules for an operator's arguments."""

from functools import cache, partial

import torch

from tests.support.pretend_gpu.cuda import KIND, indexed
from tests.support.pretend_gpu.log import log

aten = torch.ops.aten
_COPIES = {aten.copy_, aten._foreach_copy_, aten._to_copy}
_INDEXINGS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_FACTORIES = (
    *(aten.empty.memory_format, aten.empty_strided.default, aten.linspace.default),
    *(aten.arange.default, aten.arange.start, aten.arange.start_step),
    *(aten.eye.default, aten.eye.m, aten.randperm.default),
)
# The host must read a value, or must learn a result's size.
_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_HOST_KERNELS = {  # for what CUDA takes and a CPU does not
    aten.histc.default: lambda x, *args: torch.histc(x.double(), *args).to(x.dtype)
}
_DATA, _ARE_COMPATIBLE = torch.Tensor.data, torch._has_compatible_shallow_copy_type
_library = torch.library.Library("aten", "IMPL")


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda = True

    def __new__(cls, host, device):
        layout = host.shape, host.stride(), host.storage_offset()
        own = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=host.dtype, device=device)
        own.host = host
        return own

    @classmethod
    def __torch_dispatch__(cls, op, _, args=(), kwargs=None):
        return _call(op, *args, **kwargs or {})

    def __repr__(self):
        return f"{self.host} on {self.device}"

    def tolist(self):
        return self.cpu().tolist()

    def untyped_storage(self):
        return self.host.untyped_storage()

    def data_ptr(self):
        return self.host.data_ptr()


def install():
    for op in _FACTORIES:
        _library.impl(op, partial(_call, op), "PrivateUse1")
    # `torch.tensor` turns subclasses off, and so reaches the device's own kernels.
    _library.impl("_copy_from", _copy_from, "PrivateUse1")
    _library.impl(
        "_local_scalar_dense", partial(_call, aten._local_scalar_dense.default), "PrivateUse1"
    )
    torch._has_compatible_shallow_copy_type = _can_set_data
    torch.Tensor.data = property(_DATA.__get__, _set_data)
    torch.Tensor.cuda = lambda self, index=None: self.to(indexed(torch.device(KIND, index)))
    torch.Tensor.pin_memory = lambda self: self


def _can_set_data(input, from_):  # Dynamo checks these names
    """`Module.to` asks, and would otherwise make new weights, which are no longer tied."""
    is_plain = type(input) in (torch.Tensor, torch.nn.Parameter) and not input.is_meta
    return (is_plain and type(from_) is OnGpu) or _ARE_COMPATIBLE(input, from_)


def _set_data(tensor, value):
    """As with CUDA, a weight may change its device and stay the same object."""
    own = {name: x for name, x in vars(tensor).items() if name != "host"}
    if (type(tensor) is OnGpu) != (type(value) is OnGpu):
        is_weight, moved = isinstance(tensor, torch.nn.Parameter), value.detach()
        moved = torch.nn.Parameter(moved, tensor.requires_grad) if is_weight else moved
        torch.utils.swap_tensors(tensor, moved)
        vars(tensor).update(own)
    else:
        _DATA.__set__(tensor, value)
        vars(tensor).update({"host": value.host} if type(value) is OnGpu else {})


def _copy_from(source, target, non_blocking=False):
    return _call(aten.copy_.default, target, source, non_blocking)


def _call(op, *args, **kwargs):
    tensors = []
    hosts = _each(lambda x: tensors.append(x) or getattr(x, "host", x), [*args, *kwargs.values()])
    device = indexed(kwargs.get("device") or next(x.device for x in tensors if type(x) is OnGpu))
    _rule_of(op)(op, args, kwargs, tensors)
    log.counts.launches += not op.is_view
    log.counts.collectives += op.namespace == "c10d" and "barrier" not in op.name()

    args, kwargs = hosts[: len(args)], dict(zip(kwargs, hosts[len(args) :], strict=True))
    kwargs |= {"device": "cpu"} if "device" in kwargs else {}
    kernel = _HOST_KERNELS.get(op, op)
    found = log.graph.record(kernel, args, kwargs) if log.graph else kernel(*args, **kwargs)
    written = {id(getattr(x, "host", x)): x for x in tensors} if op._schema.is_mutable else {}

    def placed(host):
        if (own := written.get(id(host))) is None:
            return OnGpu(host, device) if device.type == KIND else host
        if own.shape != host.shape:  # resized in place
            own.data = OnGpu(host, device)
        return own

    return _each(placed, found)


def _each(change, value):
    """`tree_map` over tensors, which would take most of the tests' time."""
    if type(value) in (list, tuple):
        return type(value)([_each(change, own) for own in value])
    return change(value) if isinstance(value, torch.Tensor) else value


@cache
def _rule_of(op):
    if op.overloadpacket in _COPIES:
        return _copying
    if op.overloadpacket in _INDEXINGS:
        return _indexing
    return _reading if _READS & set(op.tags) else _computing


def _computing(op, _args, kwargs, tensors):
    """A host tensor without dimensions passes as a number."""
    devices = {x.device for x in tensors if x.ndim or type(x) is OnGpu}
    devices |= {kwargs["generator"].device} if kwargs.get("generator") else set()
    if len(devices) > 1:
        log.fault(f"{op} mixes {' and '.join(sorted(map(str, devices)))}")


def _reading(op, args, kwargs, tensors):
    _computing(op, args, kwargs, tensors)
    if kwargs.get("output_size") is None:
        log.wait(op.overloadpacket.__name__)


def _copying(_op, args, kwargs, tensors):
    kinds = {x.device.type for x in tensors} | {kwargs.get("device", tensors[0].device).type}
    if "cpu" in kinds and log.graph:
        log.fault("a graph would copy from or to the host")
    if "cpu" in kinds and not kwargs.get("non_blocking", args[2:] == (True,)):
        log.wait("a copy")


def _indexing(op, args, _kwargs, _tensors):
    """The indexes may be on the host. They are then copied, and the host waits for that."""
    indexes, values = [x for x in args[1] if x is not None], args[2:3]
    on_gpu = [x for x in indexes if type(x) is OnGpu]
    _computing(op, (), {}, [args[0], *values, *on_gpu])
    is_fill = any(type(x) is not OnGpu for x in values)
    if is_fill and [x.dtype for x in on_gpu] == [torch.bool]:
        return  # as `masked_fill`
    if any(x.dtype == torch.bool for x in on_gpu):
        log.wait("a boolean index")
    elif is_fill or len(on_gpu) < len(indexes):
        log.wait("an index or a value from the host")

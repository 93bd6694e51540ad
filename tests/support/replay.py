"""What a GPU needs of the decoder, checked on a CPU: a capture keeps operations and no Python."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from vlmcore.kernels import sampling
from vlmcore.models.decoding import decoder as slots

_NEED_THE_HOST = ("_local_scalar_dense", "nonzero", "masked_select", "unique", "lift_fresh")


class _Capture(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.changed = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert not any(name in op.name() for name in _NEED_THE_HOST), op
        if op.name().startswith(("aten::index.", "aten::index_put")):
            assert all(x is None or x.dtype != torch.bool for x in args[1]), "a mask as an index"
        if op._schema.is_mutable:
            self.changed.append((args[0], args[0].clone()))
        self.calls.append((op, args, kwargs or {}, found := op(*args, **kwargs or {})))
        return found

    def replay(self):
        made = {}

        def latest(tensor):
            return made.get(id(tensor), tensor)

        for op, args, kwargs, before in self.calls:
            args, kwargs = tree_map_only(torch.Tensor, latest, (args, kwargs))
            now = op(*args, **kwargs)
            made |= zip(map(id, tree_leaves(before)), tree_leaves(now), strict=True)


def as_on_a_gpu(monkeypatch, model):
    """Returns a list that gets each capture."""
    captures = []

    def captured(step):
        with _Capture() as capture:
            step()
        for tensor, before in reversed(capture.changed):  # a real capture runs nothing
            tensor.copy_(before)
        captures.append(capture)
        return capture.replay

    monkeypatch.setattr(slots, "captured", captured)
    monkeypatch.setattr(sampling, "picks_rows", lambda _: False)
    monkeypatch.setattr(model, "cuda_graphs", True)
    return captures

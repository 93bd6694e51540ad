"""Several devices on a CPU. torch forgets the index of `cpu:1`, so this remembers it.

The values are real. As between GPUs, an operation on tensors of two devices is an error.
"""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from vlmcore.store.deferred import Deferred


class Cards(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.of = WeakIdKeyDictionary()  # only those that are not on the first

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        leaves = tree_leaves((args, kwargs))
        if function == torch.Tensor.device.__get__ and args[0] in self.of:
            return torch.device("cpu", self.of[args[0]])
        cards = {self.of.get(x, 0) for x in leaves if isinstance(x, torch.Tensor) and x.ndim}
        named = [x.index or 0 for x in leaves if isinstance(x, torch.device)]
        if name == "__set__":  # `Module.to` gives each weight its new data so
            cards, named = set(), [self.of.get(args[1], 0)] if torch.is_tensor(args[1]) else []
        is_free = name in ("to", "_has_compatible_shallow_copy_type")
        assert len(cards) < 2 or is_free, f"{name} is given tensors of {cards}"
        found = function(*args, **kwargs)
        card = named[0] if named else max(cards, default=0)
        if name == "to" and found is args[0] and card != self.of.get(found, 0):
            found = found.clone()
        for tensor in tree_leaves(args[0] if name == "__set__" else found):
            if card and isinstance(tensor, torch.Tensor) and not isinstance(tensor, Deferred):
                self.of[tensor] = card
        return found

    def __enter__(self):
        make = self._make = torch.nn.Parameter.__new__

        def parameter(cls, data=None, requires_grad=True):  # which no mode sees
            made = make(cls, data, requires_grad)
            if data is not None and data in self.of:
                self.of[made] = self.of[data]
            return made

        torch.nn.Parameter.__new__ = parameter
        return super().__enter__()

    def __exit__(self, *error):
        torch.nn.Parameter.__new__ = self._make
        return super().__exit__(*error)

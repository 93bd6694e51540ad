"""What `torch.cuda` says of the pretend GPU, and its graphs."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tests.support.pretend_gpu.log import log

KIND = "gpu"
_state = SimpleNamespace(current=0)


def indexed(device):
    has_none = device.type == KIND and device.index is None
    return torch.device(KIND, _state.current) if has_none else device


def install(cards):
    def card(index=0):
        name, memory = "NVIDIA H100 80GB HBM3", 80 * 2**30
        own = {"uuid": f"pretend-{index}", "major": 9, "minor": 0, "multi_processor_count": 132}
        return SimpleNamespace(name=name, total_memory=memory, **own)

    def nothing(*_):
        pass

    answers = {
        "device_count": lambda: cards,
        "current_device": lambda: _state.current,
        "set_device": lambda own: setattr(_state, "current", getattr(own, "index", own)),
        "get_device_properties": card,
        "get_device_name": lambda *_: "a pretend GPU",
        "get_device_capability": lambda *_: (9, 0),
        "is_current_stream_capturing": lambda: log.graph is not None,
        "synchronize": lambda *_: log.wait("synchronize"),
        "get_sync_debug_mode": lambda: int(log.warns_of_waits),
        "set_sync_debug_mode": lambda mode: setattr(log, "warns_of_waits", mode in ("warn", 1)),
        "CUDAGraph": Graph,
        "graph": _capturing,
        **dict.fromkeys(("memory_allocated", "max_memory_allocated"), lambda *_: 0),
        **dict.fromkeys(("init", "reset_peak_memory_stats"), nothing),
    }
    vars(torch.cuda).update(answers)
    streams = ("Stream", "Event", "stream", "current_stream")
    module = SimpleNamespace(
        **answers,
        **{name: getattr(torch.cpu, name) for name in streams},
        **dict.fromkeys(("is_available", "is_initialized"), lambda: True),
        **dict.fromkeys(("_is_in_bad_fork", "manual_seed_all"), nothing),
        device=nullcontext,
        get_rng_state=lambda *_: torch.get_rng_state(),  # it draws from the host's generator
        set_rng_state=lambda state, *_: torch.set_rng_state(state),
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
    )
    _setup_privateuseone_for_python_backend(KIND, module)


class Graph:
    """As CUDA's: a replay runs the same operators on the same memory, and no Python between."""

    def __init__(self):
        self._calls, self._overwritten = [], []

    def record(self, op, args, kwargs):
        if hasattr(op, "_schema") and op._schema.is_mutable:
            self._overwritten += [(x, x.clone()) for x in tree_leaves(kwargs.get("out", args[0]))]
        found = op(*args, **kwargs)
        if not getattr(op, "is_view", False):
            self._calls.append((op, args, kwargs, found))
        return found

    def undo(self):
        for tensor, before in reversed(self._overwritten):
            tensor.copy_(before)

    def replay(self):
        log.counts.launches += 1
        for op, args, kwargs, found in self._calls:
            for own, new in zip(tree_leaves(found), tree_leaves(op(*args, **kwargs)), strict=True):
                own.copy_(new)


@contextmanager
def _capturing(graph, **_):
    log.graph = graph
    try:
        yield
    finally:
        log.graph = None
        graph.undo()  # a capture runs nothing

"""A decoding step as a CUDA graph, which the host launches at once."""

import warnings
from collections.abc import Callable

import torch


def runs_and_waits(step: Callable[[], None]) -> bool:
    """Run `step`, and say whether the host waited for the GPU in it. No graph can hold a wait.

    Dynamic RoPE has one, as do experts before Hopper (PyTorch issue 169970). It is looked for
    ahead of the capture, since CUDA may be unusable after one that fails.
    """
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as seen:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return any("called a synchronizing" in str(warning.message) for warning in seen)


def captured(step: Callable[[], None]) -> Callable[[], None]:
    """What `step` asks of the GPU, as one launch. Nothing runs until that is called."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # a loader's thread goes on
        step()
    return graph.replay

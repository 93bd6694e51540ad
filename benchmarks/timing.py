"""Clocks. On a shared machine a process's CPU time is far steadier than the wall's."""

import os
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any, Self, TypeVar

K = TypeVar("K")


class Stopwatch:
    """`seconds` holds `wall` time, and the `cpu` time of this process and its ended children."""

    def __enter__(self) -> Self:
        self._started = _now()
        return self

    def __exit__(self, *_: object) -> None:
        self.seconds = {name: now - self._started[name] for name, now in _now().items()}


def _now() -> dict[str, float]:
    times = os.times()
    children = times.children_user + times.children_system
    return {"wall": time.perf_counter(), "cpu": time.process_time() + children}


def side_by_side(sides: Mapping[K, Callable[[], Any]], together: bool) -> dict[K, tuple[Any, Any]]:
    """Each side's result and `seconds`, from a fresh process.

    A shared machine's speed can drift by half within minutes. `together` runs the sides at once on
    one core, so that they meet the same drift. Only their CPU times then mean anything.
    """
    timed = partial(in_fresh_process, _timed, together)
    with ThreadPoolExecutor(len(sides) if together else 1) as threads:
        return dict(zip(sides, threads.map(timed, sides.values()), strict=True))


def _timed(together: bool, work: Callable[[], Any]) -> tuple[Any, dict[str, float]]:
    if together:
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        os.setsid()  # Linux shares a core by session, and each of our ranks has its own
    with Stopwatch() as watch:
        result = work()
    return result, watch.seconds


def in_fresh_process(function: Callable[..., Any], *args: Any) -> Any:
    """So that no cache or peak of memory carries over from another measurement."""
    # Libraries print to stdout, which is for the result.
    with ProcessPoolExecutor(1, get_context("spawn"), os.dup2, (2, 1)) as pool:
        return pool.submit(function, *args).result()


def flop_counter() -> Any:
    """torch's, which is taught the CPU's attention kernels where it lacks them."""
    import torch
    from torch.utils import flop_counter as counts

    kernels = {
        "_scaled_dot_product_flash_attention_for_cpu": lambda *shapes, **_: counts.sdpa_flop_count(
            *_ungrouped(*shapes[:3])
        ),
        "_scaled_dot_product_flash_attention_for_cpu_backward": lambda *shapes, **_: (
            counts.sdpa_backward_flop_count(shapes[0], *_ungrouped(*shapes[1:4]))
        ),
    }
    own = {getattr(torch.ops.aten, name): count for name, count in kernels.items()}
    return counts.FlopCounterMode(display=False, custom_mapping=own)


def _ungrouped(query: Any, key: Any, value: Any) -> tuple[Any, ...]:
    return query, *((x[0], query[1], *x[2:]) for x in (key, value))

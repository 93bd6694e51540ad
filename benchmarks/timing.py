"""Clocks. On a shared machine a process's CPU time is far steadier than the wall's."""

import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any, Self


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


def in_fresh_process(function: Callable[..., Any], *args: Any) -> Any:
    """So that no cache or peak of memory carries over from another measurement."""
    # Libraries print to stdout, which is for the result.
    with ProcessPoolExecutor(1, get_context("spawn"), os.dup2, (2, 1)) as pool:
        return pool.submit(function, *args).result()

"""Workers and ranks as forks of a node that has done their imports, which take most of a start."""

import ctypes
import gc
import logging
import multiprocessing
import os
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from vlmcore.config.registry import RECIPES
from vlmcore.lifeline import LIFELINE, OWNER_VARIABLE
from vlmflow.tasks.compute.processes import Process

_MODULES = ("vlmcore.recipes.opening", "vlmcore.precompute.shards", "vlmcore.train.loop")
_CUDA_NOT_INITIALIZED, _PR_SET_NAME = 3, 15

log = logging.getLogger(__name__)


def import_ahead(recipe: str) -> None:
    """It starts neither CUDA nor OpenMP's threads, since a fork could then use neither."""
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # for `torch.cuda.is_available`
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    for module in _MODULES:
        import_module(module)
    _ = RECIPES[recipe].recipe_class
    torch.set_num_threads(threads)
    gc.freeze()  # or each fork's first collection would copy all their pages


def can_fork(driver: str = "libcuda.so.1") -> bool:
    """Whether no thread has started, nor CUDA. The driver itself is asked."""
    with suppress(OSError):  # it is not loaded
        count = ctypes.CDLL(driver, os.RTLD_NOLOAD).cuDeviceGetCount
        if count(ctypes.byref(ctypes.c_int())) != _CUDA_NOT_INITIALIZED:
            log.warning("CUDA has started here, so each process does its own imports")
            return False
    # The lifeline only sleeps and reads /proc, so it holds no lock that a fork would need.
    return all(x is threading.current_thread() or x.name == LIFELINE for x in threading.enumerate())


def write_output_to(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as output:
        for descriptor in (1, 2):  # the command's `sys.stdout` is its stderr
            os.dup2(output.fileno(), descriptor)


class Fork(Process):
    """`work` in a copy of this process, which `ps` and `top` show as `name`."""

    def __init__(
        self, name: str, work: Callable[[], None], log: Path, environment: Mapping[str, str]
    ) -> None:
        def begin() -> None:
            os.setsid()
            write_output_to(log)
            ctypes.CDLL(None).prctl(_PR_SET_NAME, name.encode())
            os.environ.update({**environment, OWNER_VARIABLE: str(os.getppid())})
            work()

        self.log = log
        self._process = multiprocessing.get_context("fork").Process(target=begin, name=name)
        self._process.start()
        assert self._process.pid
        self.pid = self._process.pid

    @property
    def status(self) -> int | None:
        return self._process.exitcode

    def has_ended(self, seconds: float) -> bool:
        self._process.join(seconds)
        return self.status is not None

    def wait(self) -> None:
        self._process.join()

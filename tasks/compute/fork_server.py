"""This machine's node, which forks each step's workers and ranks, so that they import nothing.

It is a fork of the run's own process, unless that already has threads, as after reading a bucket.
The standard library's `forkserver` is always a new interpreter, which imports torch a second time.
"""

import ctypes
import gc
import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import ClassVar

from vlmcore.config.placement import find_placement
from vlmcore.config.registry import RECIPES
from vlmcore.config.run import Config
from vlmcore.lifeline import LIFELINE, exit_with_owner
from vlmflow.tasks.compute.node import Node, begin_node
from vlmflow.tasks.compute.ranks import device_environment
from vlmflow.tasks.compute.workload import Attempt, Workload
from vlmflow.tasks.services.processes import Child, Fork, Process, write_output_to
from vlmflow.tasks.services.progress import leave_console

_MODULES = ("vlmcore.steps.opening", "vlmcore.precompute.shards", "vlmcore.train.loop")
_CUDA_NOT_INITIALIZED = 3
_LEAVING_SECONDS = 10

log = logging.getLogger(__name__)


class ForkServer:
    """It carries out one attempt at a time. All the runs of a process share it."""

    current: ClassVar["ForkServer | None"] = None

    def __init__(self) -> None:
        def serve() -> None:
            self._pipe.close()
            _serve(theirs)

        self._pipe, theirs = Pipe()
        self._is_busy = False
        self.process: Process
        with theirs:
            if can_fork():
                self.process = Fork("vlmflow-node", serve, Path(os.devnull), {})
            else:
                end = [theirs.fileno()]
                self.process = Child(__name__, end, Path(os.devnull), pass_fds=end)

    def send(self, attempt: Attempt) -> None:
        self._is_busy = True
        with suppress(BrokenPipeError):  # its status then says so
            self._pipe.send(attempt.folder)

    def has_ended(self, seconds: float) -> bool:
        """Whether the attempt has."""
        if self._is_busy and self._pipe.poll(seconds):
            with suppress(EOFError, ConnectionError):
                self._is_busy = self._pipe.recv()
        return not self._is_busy or self.process.status is not None

    def kill(self) -> None:
        """End an attempt whose workload has no owner any more. It should leave by itself."""
        if not self.has_ended(_LEAVING_SECONDS):
            self.process.kill()


@contextmanager
def fork_server(config: Config | None = None) -> Iterator[None]:
    """Enter this before importing Prefect, which starts threads. A form has no config yet."""
    if config and not (config.compute.fork and find_placement(config.compute).kind == "local"):
        yield
        return
    import_ahead(config.recipe if config else None)
    ForkServer.current = ForkServer()
    with ForkServer.current.process:
        try:
            yield
        finally:
            ForkServer.current = None


def import_ahead(recipe: str | None) -> None:
    """It starts neither CUDA nor OpenMP's threads, since a fork could then use neither."""
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # for `torch.cuda.is_available`
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    for module in _MODULES:
        import_module(module)
    _ = recipe and RECIPES[recipe].recipe_class
    torch.set_num_threads(threads)
    gc.freeze()  # or each fork's first collection would copy all their pages


def can_fork(driver: str = "libcuda.so.1") -> bool:
    """Whether no thread has started, nor CUDA. The driver itself is asked."""
    with suppress(OSError):  # it is not loaded
        count = ctypes.CDLL(driver, os.RTLD_NOLOAD).cuDeviceGetCount
        if count(ctypes.byref(ctypes.c_int())) != _CUDA_NOT_INITIALIZED:
            log.warning("CUDA has started here, so a new process must do the imports again")
            return False
    # The lifeline only sleeps and reads /proc, so it holds no lock that a fork would need.
    return all(x is threading.current_thread() or x.name == LIFELINE for x in threading.enumerate())


def _serve(pipe: Connection) -> None:
    import torch
    from transformers.utils.logging import disable_progress_bar

    leave_console()
    begin_node()
    disable_progress_bar()
    environment = dict(os.environ)
    with suppress(EOFError, ConnectionError):  # the run's process has ended
        while True:
            attempt = Attempt(pipe.recv())
            workload = Workload.of(attempt)
            hardware = workload.spec.hardware
            assert hardware
            write_output_to(workload.log("job"))
            import_ahead(workload.spec.record.config["recipe"])
            os.environ.update(device_environment(hardware))
            if "OMP_NUM_THREADS" not in environment:  # torch was imported before it was set
                torch.set_num_threads(hardware.threads)
            Node(workload, attempt, 0, 1, forks=can_fork()).serve()
            os.environ.clear()  # a sweep's next run may have other devices
            os.environ.update(environment)
            pipe.send(False)
    os._exit(0)  # an orderly exit takes seconds


if __name__ == "__main__":
    exit_with_owner()
    import_ahead(None)
    _serve(Connection(int(sys.argv[1])))

"""Starting child processes so that none outlives its run."""

import ctypes
import logging
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil

from vlmcore.lifeline import OWNER_VARIABLE, exit_with_owner
from vlmflow.tasks.services.environment import configure
from vlmflow.tasks.services.stacks import answer_with_stack

_PR_SET_NAME = 15


class Process(ABC):
    """A child, with its output in `log`. Leaving the `with` ends its whole tree."""

    pid: int
    log: Path

    @property
    @abstractmethod
    def status(self) -> int | None:
        """None while it runs."""

    @abstractmethod
    def has_ended(self, seconds: float) -> bool: ...

    @abstractmethod
    def wait(self) -> None: ...

    def kill(self) -> None:
        if self.status is not None:
            return
        tree = []
        with suppress(psutil.NoSuchProcess):
            # Each rank has a process group of its own, so a signal must name each.
            tree = psutil.Process(self.pid).children(recursive=True)
        with suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGKILL)
        for process in tree:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.wait()
        for process in tree:  # a GPU is free only once its process is gone
            with suppress(psutil.NoSuchProcess):
                while process.status() != psutil.STATUS_ZOMBIE:
                    with suppress(psutil.TimeoutExpired):
                        process.wait(0.1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()


class Child(Process):
    """`python -m module ...`."""

    def __init__(
        self,
        module: str,
        arguments: Sequence[object],
        log: Path,
        environment: Mapping[str, str] | None = None,
        **options: Any,
    ) -> None:
        self.log = log
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, *map(str, arguments)],
                env={**os.environ, **(environment or {}), OWNER_VARIABLE: str(os.getpid())},
                start_new_session=True,  # Ctrl-C reaches the owner alone, which then cleans up
                **{"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output, **options},
            )
        self.pid = self.process.pid

    @property
    def status(self) -> int | None:
        return self.process.poll()

    def has_ended(self, seconds: float) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        return self.process.returncode is not None

    def wait(self) -> None:
        self.process.wait()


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
            if torch := sys.modules.get("torch"):
                # torch replaces its thread pool at the first use after a fork, with no lock. Left
                # to autograd's threads, which start together, that can abort the process.
                torch.set_num_threads(torch.get_num_threads())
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


def begin_child() -> None:
    """The first call in a `Process`."""
    exit_with_owner()
    set_up_process()


def set_up_process() -> None:
    answer_with_stack()
    configure()
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # the usual 1,024 is few for many ranks
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    logging.basicConfig(format="%(asctime)s %(name)s: %(message)s")
    logging.getLogger("vlmcore").setLevel(logging.INFO)

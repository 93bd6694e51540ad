"""Starting child processes so that none outlives its run."""

import logging
import os
import resource
import signal
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil

from vlmcore.hardware import Hardware
from vlmcore.lifeline import OWNER_VARIABLE, exit_with_owner
from vlmflow.tasks.compute.stacks import answer_with_stack
from vlmflow.tasks.services.environment import configure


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


def device_environment(hardware: Hardware, only: slice = slice(None)) -> dict[str, str]:
    """What a child needs to use all of one machine's devices, or only some."""
    gpus = hardware.gpus[only]
    environment = {
        "CUDA_VISIBLE_DEVICES": ",".join(gpus),
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(hardware.threads)),
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }
    return environment if gpus else environment | {"DS_ACCELERATOR": "cpu"}

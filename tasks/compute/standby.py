"""A run's node on this machine, which has done its imports and carries out each step it is sent.

A command forks it from itself. A run that has no such fork starts one while its rows are prepared.
"""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Self

from vlmcore.config.placement import find_placement
from vlmcore.config.run import Config
from vlmflow.tasks.compute.forks import Fork, can_fork, import_ahead, write_output_to
from vlmflow.tasks.compute.node import Node, begin_node
from vlmflow.tasks.compute.processes import Child, Process, device_environment
from vlmflow.tasks.compute.work import Start, Work
from vlmflow.tasks.reporting.progress import leave_console


@dataclass(frozen=True)
class _Waiting:
    process: Process
    orders: BinaryIO

    @classmethod
    def started(cls, recipe: str, log: Path) -> Self:
        theirs, ours = _pipe()
        with theirs:
            return cls(Child(__name__, [recipe], log, stdin=theirs), ours)

    @classmethod
    def forked(cls) -> Self:
        def serve() -> None:
            ours.close()
            leave_console()
            begin_node()
            _serve(theirs, os.getppid())

        theirs, ours = _pipe()
        with theirs:
            return cls(Fork("vlmflow-node", serve, Path(os.devnull), {}), ours)

    def close(self) -> None:
        self.process.kill()
        self.orders.close()


_of_the_command: ContextVar[_Waiting | None] = ContextVar("standby", default=None)


@contextmanager
def standing_by(config: Config) -> Iterator[None]:
    """Enter this before importing Prefect, which starts threads. The runs within share one node."""
    if is_wanted := _forks(config):
        import_ahead(config.recipe)
    if not (is_wanted and can_fork()):
        yield
        return
    with closing(_Waiting.forked()) as node:
        token = _of_the_command.set(node)
        try:
            yield
        finally:
            _of_the_command.reset(token)


class Standby:
    def __init__(self, recipe: str, log: Path) -> None:
        self._recipe, self._log = recipe, log
        self._node = self._shared = _of_the_command.get()

    @classmethod
    def of(cls, config: Config, logs: Path) -> Self | None:
        return cls(config.recipe, logs / "node.log") if _forks(config) else None

    def wake(self) -> _Waiting:
        if not self._node or self._node.process.status is not None:
            self.close()
            self._node = _Waiting.started(self._recipe, self._log)
        return self._node

    def send(self, start: Start) -> Process:
        """The node notes its `status` in `start` once it is ready for another."""
        node = self.wake()
        with suppress(BrokenPipeError):  # its own status then says so
            node.orders.write(f"{json.dumps(str(start.folder))}\n".encode())
        return node.process

    def close(self) -> None:
        if self._node and self._node is not self._shared:
            self._node.close()


def _forks(config: Config) -> bool:
    return config.compute.fork and find_placement(config.compute).kind == "local"


def _pipe() -> tuple[BinaryIO, BinaryIO]:
    reading, writing = os.pipe()
    return os.fdopen(reading, "rb"), os.fdopen(writing, "wb", buffering=0)


def _serve(orders: BinaryIO, run: int) -> None:
    import torch
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    environment = dict(os.environ)
    # It watches for its run's end without a thread, which a fork must not have.
    while (line := orders.readline()) and os.getppid() == run:
        start = Start(Path(json.loads(line)))
        work = Work(start.folder.parents[1])
        assert work.spec.hardware
        write_output_to(work.log("job"))
        os.environ.update(device_environment(work.spec.hardware))
        if "OMP_NUM_THREADS" not in environment:  # torch was imported before it was set
            torch.set_num_threads(work.spec.hardware.threads)
        Node(work, start, 0, 1, forks=True).serve()
        os.environ.clear()  # a sweep's next run may have other devices
        os.environ.update(environment)
        if work.owner.is_taken():
            start.node(0).append({"status": 0})
    os._exit(0)  # an orderly exit takes seconds


def main(recipe: str) -> None:
    begin_node()
    run = os.getppid()  # before the imports, during which it may die
    import_ahead(recipe)
    _serve(sys.stdin.buffer, run)


if __name__ == "__main__":
    main(*sys.argv[1:])

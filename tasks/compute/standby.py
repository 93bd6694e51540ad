"""A run's node on this machine. It does its imports once, while the rows are prepared, and then
carries out each step that it is sent."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from vlmcore.hardware import Hardware
from vlmflow.tasks.compute.forks import import_ahead, write_output_to
from vlmflow.tasks.compute.node import Node
from vlmflow.tasks.compute.preemption import WARNINGS
from vlmflow.tasks.compute.processes import Child, device_environment, set_up_process
from vlmflow.tasks.compute.work import Start, Work


class Standby:
    def __init__(self, recipe: str, hardware: Hardware, logs: Path) -> None:
        self._recipe, self._hardware, self._log = recipe, hardware, logs / "node.log"
        self._node: Child | None = None

    def wake(self) -> Child:
        if not self._node or self._node.status is not None:
            self.close()
            environment = device_environment(self._hardware)
            options = {"stdin": subprocess.PIPE, "bufsize": 0}
            self._node = Child(__name__, [self._recipe], self._log, environment, **options)
        return self._node

    def send(self, start: Start) -> Child:
        """The node notes its `status` in `start` once it is ready for another."""
        node = self.wake()
        assert node.process.stdin
        with suppress(BrokenPipeError):  # its own status then says so
            node.process.stdin.write(f"{json.dumps(str(start.folder))}\n".encode())
        return node

    def close(self) -> None:
        if self._node and self._node.process.stdin:
            self._node.kill()
            self._node.process.stdin.close()


def main(recipe: str) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, WARNINGS)  # also for every process under this one
    set_up_process()
    run = os.getppid()
    import_ahead(recipe)
    # It watches for its run's end without a thread, which a fork must not have.
    while (line := sys.stdin.readline()) and os.getppid() == run:
        start = Start(Path(json.loads(line)))
        work = Work(start.folder.parents[1])
        write_output_to(work.log("job"))
        Node(work, start, 0, 1, forks=True).serve()
        if work.owner.is_taken():
            start.node(0).append({"status": 0})
    os._exit(0)  # an orderly exit takes seconds


if __name__ == "__main__":
    main(*sys.argv[1:])

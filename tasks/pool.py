"""One long-lived worker for each device, shared by a step's shard tasks."""

import json
import subprocess
from collections.abc import Callable
from contextlib import suppress
from queue import LifoQueue
from threading import Lock
from typing import Any, Self

from tasks.devices import device_environment
from tasks.processes import Child
from tasks.run import Run
from vlmcore.errors import RunError


class Pool:
    def __init__(self, run: Run, step: str) -> None:
        self._run, self._step = run, step
        self._workers: dict[int, Child] = {}
        self._idle: LifoQueue[int] = LifoQueue()
        self._lock = Lock()
        self.closed = False
        for device in reversed(range(run.hardware.count)):
            self._idle.put(device)

    def compute(self, request: dict[str, Any], on_rows: Callable[[int], None]) -> dict[str, str]:
        """Have a free worker compute one shard. Returns the rows that failed alone."""
        device = self._idle.get()
        try:
            return self._ask(self._worker(device), request, on_rows)
        finally:
            self._idle.put(device)

    def _worker(self, device: int) -> Child:
        """Started when first needed, and again if it has died."""
        run = self._run
        with self._lock:
            if self.closed:
                raise RunError("it was interrupted")
            if device not in self._workers or self._workers[device].process.poll() is not None:
                self._workers[device] = Child(
                    "tasks.worker",
                    [run.store.root, run.record.run, self._step],
                    run.folder / "logs" / f"{self._step}-{device}.log",
                    device_environment(run.hardware, only=device),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                )
            return self._workers[device]

    def _ask(
        self, worker: Child, request: dict[str, Any], on_rows: Callable[[int], None]
    ) -> dict[str, str]:
        requests, replies = worker.process.stdin, worker.process.stdout
        assert requests and replies
        with suppress(BrokenPipeError, json.JSONDecodeError):  # both mean that it has died
            requests.write(f"{json.dumps(request)}\n".encode())
            requests.flush()
            for reply in map(json.loads, replies):
                if "failed" in reply:
                    return reply["failed"]
                if "error" in reply:
                    if not reply["healthy"]:
                        worker.kill()
                    raise RunError(reply["error"])
                on_rows(reply["rows"])
        raise RunError(f"its worker died with status {worker.process.wait()}. See {worker.log}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self.closed = True
        for worker in self._workers.values():
            worker.kill()

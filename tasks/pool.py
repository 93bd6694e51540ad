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
        self.stopped: str | None = None  # why no more shards can be computed
        self._failed_starts = 0
        for device in reversed(range(run.hardware.count)):
            self._idle.put(device)

    def compute(self, request: dict[str, Any], on_rows: Callable[[int], None]) -> dict[str, str]:
        """Have a free worker compute one shard. Returns the rows that failed alone."""
        device = self._idle.get()
        loaded = False

        def report(count: int) -> None:
            nonlocal loaded
            loaded, self._failed_starts = True, 0
            on_rows(count)

        try:
            return self._ask(self._worker(device), request, report)
        except RunError as error:
            # A model that does not load would otherwise be tried again for every shard.
            self._failed_starts += not loaded
            if self._failed_starts > self._run.recipe.config.precompute.retries:
                self.stopped = self.stopped or f"the model did not load: {error}"
            raise
        finally:
            self._idle.put(device)

    def _worker(self, device: int) -> Child:
        """Started when first needed, and again if it has died."""
        run = self._run
        with self._lock:
            if self.stopped:
                raise RunError(self.stopped)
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
            self.stopped = "it was interrupted"
        for worker in self._workers.values():
            worker.kill()

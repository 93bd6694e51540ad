"""Writing while the device goes on."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class Background:
    """One job at a time, in a thread. Its error is raised by the next `start` or `wait`."""

    def __init__(self) -> None:
        self._running: Future[None] | None = None

    def start(self, job: Callable[[], None]) -> None:
        self.wait()
        thread = ThreadPoolExecutor(1)
        self._running = thread.submit(job)
        thread.shutdown(wait=False)

    def wait(self) -> None:
        running, self._running = self._running, None
        if running:
            running.result()

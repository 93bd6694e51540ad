"""A process's private memory, which is Linux's `RssAnon`. Mapped files are not in it."""

import os
import re
import threading
import time
from pathlib import Path
from typing import Self


def return_freed_memory() -> None:
    """In processes that start from now on, so that what they hold is what they use."""
    os.environ["MALLOC_MMAP_THRESHOLD_"] = os.environ["MALLOC_TRIM_THRESHOLD_"] = str(2**20)
    os.environ["MALLOC_TOP_PAD_"] = "0"


class PrivateMemory:
    """`added` is the peak inside the block, over the more of what is held before and after it."""

    def __enter__(self) -> Self:
        self.before = self.peak = _private_bytes()
        self._started, self._is_over = time.perf_counter(), threading.Event()
        self._watcher = threading.Thread(target=self._watch)
        self._watcher.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_over.set()
        self._watcher.join()
        self.seconds, self.after = time.perf_counter() - self._started, _private_bytes()
        self.added = max(0, self.peak - max(self.before, self.after))

    def _watch(self) -> None:
        while not self._is_over.wait(0.002):
            self.peak = max(self.peak, _private_bytes())


def _private_bytes() -> int:
    found = re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())
    assert found
    return 1024 * int(found[1])

"""Leases as `flock` locks. The kernel ends one when its holder dies, so none goes stale."""

import fcntl
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self


class Lease:
    def __init__(self, path: Path, shared: bool = False) -> None:
        self.path = path
        self._mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        self._descriptor: int | None = None

    def try_acquire(self) -> bool:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = _open_for_everyone(self.path)
        with suppress(BlockingIOError, FileNotFoundError):
            fcntl.flock(descriptor, self._mode | fcntl.LOCK_NB)
            # `gc` may have deleted the file between the open and the lock.
            if os.fstat(descriptor).st_ino == self.path.stat().st_ino:
                self._descriptor = descriptor
                return True
        os.close(descriptor)
        return False

    def acquire(self, on_wait: Callable[[], None] = lambda: None) -> Self:
        """Block until the lease is held. `on_wait` is called once, if another holds it."""
        if not self.try_acquire():
            on_wait()
            while not self.try_acquire():
                time.sleep(0.2)
        return self

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def is_taken(self) -> bool:
        """Whether someone holds it for themselves."""
        if not self.path.exists():
            return False
        with Lease(self.path, shared=True) as probe:
            return not probe.try_acquire()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def _open_for_everyone(path: Path) -> int:
    # Linux refuses O_CREAT on another user's file in a sticky folder such as /tmp.
    with suppress(FileNotFoundError):
        return os.open(path, os.O_RDWR)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT)
    with suppress(PermissionError):
        os.fchmod(descriptor, 0o666)
    return descriptor

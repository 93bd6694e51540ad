"""Leases as locks on open files. The kernel ends one when its holder dies, so none goes stale.

They are Linux's open file description locks. Unlike `flock`, those can be asked about without
being taken.
"""

import fcntl
import os
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

_WHOLE_FILE = struct.Struct("h30x")  # `struct flock`, with its type and otherwise zeros
_OUTLASTS_UPKEEP = 1.0  # seconds. `gc` holds each free lease for an instant, to delete its file.


class Lease:
    """One such lock, which is exclusive unless it is `shared`."""

    def __init__(self, path: Path, shared: bool = False) -> None:
        self.path = path
        self._mode = fcntl.F_RDLCK if shared else fcntl.F_WRLCK
        self._descriptor: int | None = None

    def try_acquire(self) -> bool:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = _open_for_everyone(self.path)
        with suppress(BlockingIOError, PermissionError, FileNotFoundError):
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _WHOLE_FILE.pack(self._mode))
            # `gc` may have deleted the file between the open and the lock.
            if os.fstat(descriptor).st_ino == self.path.stat().st_ino:
                self._descriptor = descriptor
                return True
        os.close(descriptor)
        return False

    def acquire_unless_kept(self) -> bool:
        """For a taker that gives up on a real holder, and so must not on a passing one."""
        for _ in range(10):
            if self.try_acquire():
                return True
            time.sleep(_OUTLASTS_UPKEEP / 10)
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
        """Whether anyone holds it."""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            found = fcntl.fcntl(file, fcntl.F_OFD_GETLK, _WHOLE_FILE.pack(fcntl.F_WRLCK))
            return _WHOLE_FILE.unpack(found)[0] != fcntl.F_UNLCK
        return False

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

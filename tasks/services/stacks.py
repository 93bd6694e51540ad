"""Asking a run's processes on this machine where they are."""

import ctypes
import faulthandler
import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil

from vlmflow.tasks.services.deadline import Deadline

_QUESTION = signal.SIGUSR1
_ANSWER_SECONDS = 5


def answer_with_stack() -> None:
    """When asked, this process writes its main thread's stack to its log."""
    faulthandler.register(_QUESTION, all_threads=False)  # reading a running thread can crash


def child_stacks(logs: Path) -> str:
    """Of each process under this one that has its log in `logs`."""
    found = ""
    # Each before its parent, since the work is done furthest down.
    for child in reversed(psutil.Process().children(recursive=True)):
        with suppress(psutil.Error, OSError):
            log = Path(f"/proc/{child.pid}/fd/2").readlink()
            if log.parent == logs.resolve():
                found += f"Process {child.pid}, in {log.name}\n{_ask(child, log)}\n"
    return found


def _ask(child: psutil.Process, log: Path) -> str:
    with log.open("rb") as file:
        file.seek(log.stat().st_size)
        child.resume()  # a stopped process would not answer
        # To the main thread. Sent to the process, it goes to any thread that happens to be awake.
        ctypes.CDLL(None).tgkill(child.pid, child.pid, _QUESTION)
        answer, deadline = b"", Deadline(_ANSWER_SECONDS)
        while not deadline.passed:
            time.sleep(0.1)
            answer += (new := file.read())
            if b"most recent call first" in answer and not new:
                break
    return answer.decode(errors="replace") or "It did not answer.\n"

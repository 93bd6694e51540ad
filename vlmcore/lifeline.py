"""Ends a child process when its run dies, even by `kill -9`, which no handler sees."""

import os
import threading
import time
from contextlib import suppress

import psutil

OWNER_VARIABLE = "VLMFLOW_OWNER_PID"
LIFELINE = "lifeline"  # its thread


def exit_with_owner(owner_pid: int | None = None) -> None:
    pid = owner_pid or int(os.environ[OWNER_VARIABLE])

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            owner = psutil.Process(pid)
            while owner.is_running() and owner.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.25)
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()
        os._exit(1)

    threading.Thread(target=watch, name=LIFELINE, daemon=True).start()

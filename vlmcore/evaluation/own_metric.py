"""A metric or reward of the user's own: `function(answer, row)` in a Python file.

It runs in a process of its own, since only a process can be stopped wherever it hangs.
"""

import json
import math
import os
import select
import signal
import subprocess
import sys
import weakref
from base64 import b64encode
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from vlmcore.data.values import quoted
from vlmcore.errors import InputError, RowError
from vlmcore.evaluation import own_process
from vlmcore.evaluation.own_reads import Reads
from vlmcore.metrics import OWN_METRIC

_LOADING_SECONDS = 600  # it may import or download a model


@dataclass
class OwnMetric:
    """Call it with an answer and its row. Its process starts at the first call."""

    setting: str
    path: str
    name: str
    code: bytes  # the file as it was when the run began
    seconds: float  # for one call
    is_share: bool = True  # else any finite number will do
    reads: Reads | None = None  # without it, nothing that it gives may be stored
    first_row: Callable[[], dict[str, Any] | None] = dict  # None until the rows are prepared
    _child: subprocess.Popen[bytes] | None = None
    _was_called: bool = False

    @property
    def key(self) -> str:
        """Of its code and what it reads. A new version is tried first, to see what a call reads."""
        assert self.reads
        if key := self.reads.key:
            return key
        if (row := self.first_row()) is None:
            return "to come"
        if not self._was_called:
            with suppress(RowError):
                self("This is an answer.", row)
        return self.reads.fix_key()

    def load(self) -> None:
        if self._child:
            return
        self._child = subprocess.Popen(
            [sys.executable, "-P", own_process.__file__, self.path],
            cwd=self.reads.cwd if self.reads else None,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            start_new_session=True,
        )
        self._stop = weakref.finalize(self, _kill, self._child, os.getpid())
        request = {"name": self.name, "code": b64encode(self.code).decode()}
        try:
            if not self._ask(request, _LOADING_SECONDS):
                raise InputError(f"{self.setting}: {self.path} has no function {self.name}")
        except RowError as error:
            raise InputError(f"{self.setting}: {self.path} failed: {error}") from None

    def __call__(self, answer: str, row: dict[str, Any]) -> tuple[float, dict[str, float]]:
        """The score, and its named parts. Those that are None do not apply to the row."""
        self.load()
        self._was_called = True
        found = self._ask({"answer": answer, "row": row}, self.seconds)
        if not isinstance(found, dict):
            return self._checked(found), {}
        named = ((name, value) for name, value in found.items() if value is not None)
        if not (parts := {name: self._checked(value, name) for name, value in named}):
            raise RowError(f"it returned {quoted(found)}, which holds no number")
        return parts.pop(OWN_METRIC, fmean(parts.values())), parts

    def _checked(self, score: Any, part: str | None = None) -> float:
        is_number = isinstance(score, int | float) and math.isfinite(score)
        if not is_number or (self.is_share and not 0 <= score <= 1):
            wanted = "a number from 0 to 1" if self.is_share else "a finite number"
            where = "" if part is None else f" as {quoted(part)}"
            raise RowError(f"it returned {quoted(score)}{where}, and not {wanted}")
        return float(score)

    def _ask(self, request: dict[str, Any], seconds: float) -> Any:
        child = self._child
        assert child and child.stdin and child.stdout
        with suppress(BrokenPipeError):
            child.stdin.write(json.dumps(request | {"seconds": seconds}).encode() + b"\n")
            child.stdin.flush()
        (waiting := select.poll()).register(child.stdout, select.POLLIN)
        has_spoken = waiting.poll(1000 * seconds)
        if not (line := has_spoken and child.stdout.readline()):
            self._child = None  # the next call gets a new one
            self._stop()
            if has_spoken:
                raise RowError(f"its process ended, with status {child.returncode}")
            raise RowError(f"it did not return in {seconds:g} s (compute.function_seconds)")
        reply = json.loads(line)
        if self.reads and (reply["reads"] or reply["written"] or not self.reads.version):
            try:
                self.reads.note(map(tuple, reply["reads"]), reply["written"])
            except BaseException:
                self._child = None  # it may keep what it has read, and not say so again
                self._stop()
                raise
        if "error" in reply:
            raise RowError(reply["error"])
        return reply["value"]


def _kill(child: subprocess.Popen[bytes], owner: int) -> None:
    """With whatever it started. A forked loader must leave its parent's alone."""
    if os.getpid() == owner:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        with suppress(BrokenPipeError), child:
            pass

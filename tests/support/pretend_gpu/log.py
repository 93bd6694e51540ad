"""What the pretend GPU was asked to do."""

import sys
import warnings
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass
class Counts:
    launches: int = 0
    waits: Counter = field(default_factory=Counter)  # by the operator and the line that called it
    collectives: int = 0


class Log:
    def __init__(self):
        self.counts = Counts()
        self.faults = []  # kept, since the product may catch the error and go on
        self.warns_of_waits = False
        self.graph = None  # that is being captured

    @contextmanager
    def counting(self):
        self.counts = counts = Counts()
        yield counts
        self.counts = Counts()

    def wait(self, cause):
        if self.graph:
            self.fault(f"{cause} waits for the device while a graph is captured")
        if self.warns_of_waits:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=2)
        self.counts.waits[f"{cause} at {_caller()}"] += 1

    def fault(self, cause):
        self.faults.append(message := f"{cause}, at {_caller()}")
        raise RuntimeError(message)


def _caller():
    frame = sys._getframe()
    while frame:
        for package in ("/vlmcore/", "/transformers/", "/peft/", "/deepspeed/", "/benchmarks/"):
            if package in (path := frame.f_code.co_filename):
                return f"{path[path.rindex(package) + 1 :]}:{frame.f_code.co_name}"
        frame = frame.f_back
    return "a test"


log = Log()

"""Following a run from outside, while the real command carries it out."""

import json
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.support import warm
from tests.support.cli import wait_for
from tests.support.runs import assert_same_training, starting_weights
from tests.support.servers import kill_tree
from vlmcore.store.checkpoints import Checkpoints
from vlmcore.store.journal import Journal
from vlmcore.store.root import Store
from vlmcore.store.runs import Runs
from vlmflow.tasks.compute.workload import Workload


def watch_for(condition):
    """For conditions that cost something to ask, over a whole run on a busy machine."""
    return wait_for(lambda: condition() or time.sleep(0.25), seconds=1200)


class Command:
    def __init__(self, process, out, err):
        self.process, self._out, self._err = process, out, err

    @property
    def stderr(self):
        return self._err.read_text()

    def until(self, condition):
        """As `watch_for`, but it fails at once if the command ends."""

        def check():
            running, found = self.process.poll() is None, condition()
            assert found or running, self.stderr
            return found

        return watch_for(check)

    def report(self, status=0):
        assert self.process.wait() == status, self.stderr
        assert "Traceback" not in self.stderr
        return json.loads(self._out.read_text())


@contextmanager
def started(config, name="command", **options):
    out, err = config.with_name(f"{name}.out"), config.with_name(f"{name}.err")
    process = warm.start(["run", config, "--json"], out, err, **options)
    try:
        yield Command(process, out, err)
    finally:
        if process.poll() is None:
            kill_tree(process)


def step_of(store, name):
    return next((record.step(name) for record in Runs(Store(store)).all()), None)


def task_events(store):
    return [event for path in store.glob("runs/*/tasks.jsonl") for event in Journal(path).read()]


def nodes_that_computed(store, step):
    own = (event for event in task_events(store) if event["name"].startswith(f"{step}/"))
    return {event["node"] for event in own if event["state"] == "completed"}


def hold_in_a_shard(worker, store):
    """Stop a worker that has finished one shard, while it holds another."""
    wait_for(lambda: list(store.glob("tables/*/shards/[!.]*")), every=0.001)
    [workload] = Workload.all(next(store.glob("runs/*")))
    while True:
        worker.suspend()
        wait_for(lambda: worker.status() == psutil.STATUS_STOPPED, every=0.001)
        begun = [claim for claim in workload.claims() if claim.journal.read()]
        if len(begun) > 1 and not all(claim.outcome() for claim in begun):
            return
        assert len(begun) < 12, "it was too fast to be held"
        worker.resume()
        time.sleep(0.002)


def steps_taken(store, since=0):
    """The numbers of the steps in all the store's curves."""
    curves = (Journal(path).read() for path in store.glob("models/*/metrics.jsonl"))
    return [entry["step"] for curve in curves for entry in curve if entry["time"] > since]


def assert_same_weights(step, expected, first="train"):
    """`step` is of a report, and `expected` a run in one process that began with `first`."""
    last = Checkpoints(Path(step["output"]).parent).all()[-1]
    attempt = starting_weights(expected.recipe, first)
    assert_same_training(dict(last.tensors()), expected.weights(step["name"]), attempt)

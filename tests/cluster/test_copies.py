"""A launcher that starts the same command on each node, and sets its rank."""

import os
import shutil
from contextlib import ExitStack, contextmanager

import pytest

from tests.support.cli import descendants, steps, wait_for, write_config
from tests.support.clock import Clock
from tests.support.servers import free_ports
from tests.support.watching import (
    assert_same_weights,
    hold_in_a_shard,
    nodes_that_computed,
    started,
    step_of,
    steps_taken,
)

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("cluster"), pytest.mark.timeout(1500)]


@contextmanager
def launched(folder, settings, **environment):
    changed = {"store": {"path": str(folder / "store")}, "compute": {"strategy": "fsdp"}}
    config = write_config(folder, settings | changed)
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(*free_ports(1)), "WORLD_SIZE": "2"}
    shared |= environment
    with ExitStack() as stack:
        yield [
            stack.enter_context(started(config, rank, env=os.environ | shared | {"RANK": rank}))
            for rank in "10"
        ][::-1]


def test_two_copies_carry_out_one_run_show_where_each_stalled_and_outlive_one(
    tmp_path, kto, prefect_api
):
    (settings, expected), store = kto, tmp_path / "store"
    clock = Clock(tmp_path)
    with launched(tmp_path, settings, **clock.environment) as (first, second):
        [held] = first.until(lambda: descendants(first.process, "compute.worker"))
        held.suspend()
        [worker] = first.until(lambda: descendants(second.process, "compute.worker"))
        hold_in_a_shard(worker, store)
        held.resume()
        first.until(lambda: len(nodes_that_computed(store, "bref")) == 2)
        worker.resume()
        wait_for(lambda: steps_taken(store))
        descendants(second.process, "compute.rank")[-1].suspend()
        clock.advance_until(lambda: list(store.glob("runs/*/logs/stacks.txt")), minutes=60)
        assert "train made no progress" in first.report(status=1)["error"]
        assert second.process.wait() == 1 and "train made no progress" in second.stderr
    nodes = next(store.glob("runs/*/logs/stacks.txt")).read_text().split("Node ")[1:]
    assert ["vlmcore/train/loop.py" in stacks for stacks in nodes] == [True, True]

    shutil.rmtree(store / "models")  # woken for its stack, the rank may have gone on to the end
    with launched(tmp_path, settings) as (first, second):
        wait_for(lambda: steps_taken(store))
        assert step_of(store, "train").state == "running"
        second.process.terminate()  # as when its pod is evicted
        done = first.report()
        assert second.process.wait() == 1
    assert "resuming after step" in "".join(
        p.read_text() for p in store.glob("runs/*/logs/train-*")
    )
    assert steps(done)["train"]["compute"]["devices"] == 1 and len(list(store.glob("runs/*"))) == 1
    assert_same_weights(steps(done)["train"], expected)

    with launched(tmp_path, settings) as copies:
        again, same = (copy.report() for copy in copies)
    assert again == same and again["model"] == done["model"]

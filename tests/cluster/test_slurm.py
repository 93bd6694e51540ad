"""Whole runs on a real Slurm of two nodes."""

import json
import re
import shlex
import time
from pathlib import Path

import pytest

from tests.soak.faults import kill
from tests.support.cli import invoke, steps, vlmflow, wait_for, write_config
from tests.support.runs import carry_out
from tests.support.slurm import NODES
from tests.support.warm import COMMAND
from tests.support.watching import (
    assert_same_weights,
    hold_in_a_shard,
    nodes_that_computed,
    started,
    step_of,
    steps_taken,
    task_events,
    watch_for,
)
from vlmcore.store.checkpoints import Checkpoints

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("cluster"), pytest.mark.timeout(1500)]

HOSTILE = 'it\'s $(touch pwned) `touch pwned`; "a" #b'


def on_nodes(folder, settings, **compute):
    """The same config with only `compute` and `store` changed."""
    store = folder / "a store's $HOME"
    changed = settings | {"store": {"path": str(store)}, "compute": compute}
    return write_config(folder, changed), store


def kill_node(slurm, node):
    """As a host's loss would, with no last word from any of its processes."""
    [process] = slurm.processes(node, "vlmflow.tasks.compute.node")
    kill(process, *process.children(recursive=True))


def test_jobs_outlive_a_lost_node_their_submitter_and_a_time_limit(
    tmp_path, kto, slurm, prefect_api
):
    settings, expected = kto
    options = {"partition": "main", "gpus_per_node": 0, "options": {"comment": HOSTILE}}
    config, store = on_nodes(tmp_path, settings, nodes=2, slurm=options)

    def states_on(node):
        return [event["state"] for event in task_events(store) if event.get("node") == node]

    with started(config, cwd=tmp_path) as run:
        # n1 is held back, so that n2 surely finishes one shard and is lost with another.
        [held] = run.until(lambda: slurm.processes("n1", "vlmflow.tasks.compute.worker"))
        held.suspend()
        [worker] = run.until(lambda: slurm.processes("n2", "vlmflow.tasks.compute.worker"))
        hold_in_a_shard(worker, store)
        first_job = step_of(store, "bref").job["id"]
        assert slurm.field(first_job, "Comment") == HOSTILE
        kill_node(slurm, "n2")
        held.resume()

        [rank] = run.until(lambda: slurm.processes("n2", "vlmflow.tasks.compute.rank"))
        wait_for(lambda: len(steps_taken(store)) >= 3)
        rank.suspend()
        run.until(lambda: "train-n1.log" in step_of(store, "train").job["log"])
        job = step_of(store, "train").job["id"]
        assert slurm.queue() == [job] != [first_job]  # the first step's nodes are given back
        run.process.kill()
    name = next(store.glob("runs/*")).name
    shown = vlmflow("status", name, "--store", store).stdout
    assert f"Job {job} goes on" in shown and "train-n1.log" in shown
    assert not invoke("store", "gc", "--older-than=0", "--store", store)["removed"]

    # With no other process left, training goes on, and saves at the signal before a time limit.
    before = len(steps_taken(store))
    rank.resume()
    wait_for(lambda: len(steps_taken(store)) >= before + 3)
    rank.suspend()
    slurm.call("scancel", "--signal=USR2", job)
    watch_for(lambda: "got SIGUSR2" in next(store.glob("runs/*/logs/train-job.log")).read_text())
    rank.resume()
    watch_for(lambda: slurm.field(job, "State") == "PENDING")
    [saved] = Checkpoints(next(store.glob("models/*"))).all()
    assert saved.step == max(steps_taken(store)) < 100

    [rank] = watch_for(lambda: slurm.processes("n2", "vlmflow.tasks.compute.rank"))
    rank.suspend()  # or the job might end before the command has started
    with started(config, "again", cwd=tmp_path) as run:
        run.until(lambda: f"attached to job {job}" in run.stderr)
        rank.resume()
        done = run.report()
    assert done["run"] == name
    train = steps(done)["train"]
    assert nodes_that_computed(store, "bref") == set(NODES) and states_on("n2")[-1] == "running"
    assert train["job"]["id"] == job and slurm.field(job, "RestartCnt") == "1"
    log = next(store.glob("runs/*/logs/train-n1.log")).read_text()
    assert f"resuming after step {saved.step}" in log
    assert steps_taken(store) == list(range(1, 101)) and train["compute"]["devices"] == 2
    assert_same_weights(train, expected)
    assert not [*tmp_path.rglob("pwned"), *store.glob("runs/*/work/*")]
    watch_for(lambda: not slurm.queue())


def test_an_allocation_outlives_a_lost_node_and_requeues_itself(tmp_path, kto, slurm, prefect_api):
    settings, expected = kto
    config, store = on_nodes(tmp_path, settings)
    carry_out(settings | {"store": {"path": str(store)}}, until="bref").recipe.store.close()
    job = slurm.submit(tmp_path, [*COMMAND, "run", config, "--json"], "--nodes=2", "--requeue")

    def held_rank(unlike=None):
        def check():
            assert job in slurm.queue(), (tmp_path / "err").read_text()
            return set(slurm.processes("n1", "vlmflow.tasks.compute.rank")) - {unlike}

        [rank] = watch_for(check)
        if unlike:
            wait_for(lambda: not steps_taken(store))  # it starts over, as nothing was saved
        wait_for(lambda: len(steps_taken(store)) >= 3)
        rank.suspend()
        return rank

    rank = held_rank()
    kill_node(slurm, "n2")
    rank = held_rank(unlike=rank)
    time.sleep(1)  # for the run to see these steps, and know that there is something to save
    slurm.call("scancel", "--batch", "--signal=USR2", job)
    watch_for(lambda: re.search(r"ShdPnd:\s+0*800\n", Path(f"/proc/{rank.pid}/status").read_text()))
    rank.resume()
    watch_for(lambda: job not in slurm.queue())

    assert slurm.field(job, "State") == "COMPLETED", (tmp_path / "err").read_text()
    assert slurm.field(job, "RestartCnt") == "1"
    done = steps(invoke("status", "elbo_kto@latest", "--store", store))["train"]
    assert "resuming after step" in next(store.glob("runs/*/logs/train-n1.log")).read_text()
    assert done["compute"]["devices"] == 2 and steps_taken(store) == list(range(1, 101))
    assert_same_weights(done, expected)


def test_the_doctor_checks_every_node_of_an_allocation(tmp_path, slurm):
    line = [*COMMAND, "doctor", "compute.devices=1", f"store.path={tmp_path / 'store'}", "--json"]
    files = f"--output={tmp_path / 'out'}", f"--error={tmp_path / 'err'}"
    slurm.call("sbatch", "--wait", "--nodes=2", *files, f"--wrap={shlex.join(line)}")
    found = json.loads((tmp_path / "out").read_text())
    assert found["passed"] and found["devices"] == "2 CPU processes on 2 nodes"
    assert "over 2 ranks" in steps({"steps": found["checks"]})["collectives"]["detail"]

"""Seeded histories of all that users do to a store. After each event, every name still holds."""

import os
import shutil
import signal
import sys
import tempfile
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from safetensors.torch import load_file

from tests.support.cli import invoke
from tests.support.monet import monet_settings
from tests.support.runs import Outcome, kto_rows, kto_settings, retry, start, write_rows
from vlmcore.config.run import ModelSettings
from vlmcore.errors import InputError
from vlmcore.hashing import digest_bytes
from vlmcore.models.families.registry import family_of
from vlmcore.models.source import resolve_model
from vlmcore.store.champions import Champions
from vlmcore.store.root import Store
from vlmcore.store.runs import Runs
from vlmflow.tasks.reporting import publishing

LAST_STAGE = {"kto": "train", "monet": "stage3"}
configs = st.tuples(
    st.sampled_from(["kto", "kto", "kto", "monet"]),
    st.sampled_from(["seed=0", "seed=1", "train.max_steps=1"]),
    st.sampled_from(["train.lora=null", "train.lora.r=2"]),
    st.booleans(),  # whether it goes on from the name's latest model
)


def opened(name, store):
    """A hash of the weights that a name or folder loads as."""
    with Store(store) as own:
        source = resolve_model(ModelSettings(path=name), own)
        weights = family_of(source).load(source, "float32").network.parameters()
        return digest_bytes(torch.cat([weight.flatten() for weight in weights]).numpy())


def killed_at(write, work):
    """Do `work` in a process that gets a real SIGKILL as it opens its nth draft."""
    if pid := os.fork():
        os.waitpid(pid, 0)
        return
    writes = count(1)

    def on_audit(event, arguments):
        if event == "open" and "/.tmp-" in str(arguments[0]) and next(writes) == write:
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        sys.addaudithook(on_audit)
        work()
    finally:
        os._exit(0)


class History(RuleBasedStateMachine):
    def __init__(self, recipes, folder):
        super().__init__()
        self.recipes, self.folder = recipes, Path(tempfile.mkdtemp(dir=folder))
        self.moves, self.exports = count(), {}
        self.expected, self.counted = (
            {},
            set(),
        )  # weights by name, and the runs that have had theirs
        self.runs, self.newest = [], {}
        self.weights, self.changes = {}, 0  # of each champion, and how often the title moved
        self._live_in(self.folder / "home")

    def _live_in(self, home):
        self.home, self.store = home, home / "store"
        os.environ["VLMFLOW_HOME"] = str(home)

    def _start(self, config, until=None):
        name, change, lora, goes_on = config
        changes = [f"name={name}", change, lora]
        changes += [f"promote.export={self.folder / 'served'}"] * (name == "kto")
        if goes_on and f"{name}@latest" in self.expected:
            changes.append(f"model.path={name}@latest")
        return start(self.recipes[name] | {"store": {}}, *changes, until=until)

    def _note(self, run):
        """What the run reports is what its name must mean, if it has just made its last model."""
        report, name = invoke("status", run), run.partition("-")[0]
        [last] = (step for step in report["steps"] if step["name"] == LAST_STAGE[name])
        is_made = report["state"] == "completed" and last["state"] in ("completed", "reused")
        if is_made and run not in self.counted:
            self.counted.add(run)
            begun = Runs(Store(self.store)).load(run).started
            if self.newest.setdefault(name, begun) <= begun:  # a retry may finish an older run
                self.newest[name] = begun
                self.expected[f"{name}@latest"] = opened(report["model"], self.store)
        self.runs = [found["run"] for found in invoke("status")["runs"]]
        self._note_champion()

    def _note_champion(self, allowed=("promoted",)):
        """It moves only by a change in its history, and as that change says."""
        with Store(self.store) as store:
            history = Champions(store).read("kto").history
            for change in history[self.changes :]:
                assert change.action in allowed
                if change.action == "rolled back":
                    assert change.model in self.weights
                else:
                    self.weights[change.model] = opened(str(self.store / change.model), self.store)
                self.expected["kto@champion"] = self.weights[change.model]
            self.changes = len(history)
            publishing.catch_up(store, "kto")  # as `serve` does after a kill

    @precondition(lambda self: any(run.startswith("kto") for run in self.runs))
    @rule(which=st.integers(0, 9), write=st.none() | st.integers(1, 20))
    def force(self, which, write):
        own = [run for run in self.runs if run.startswith("kto")]
        self._by_hand(publishing.force, own[-1 - which % len(own)], write, "forced")

    @precondition(lambda self: self.changes > 1)
    @rule(write=st.none() | st.integers(1, 6))
    def roll_back(self, write):
        self._by_hand(publishing.roll_back, "kto", write, "rolled back")

    def _by_hand(self, command, name, write, action):
        def work():
            with Store(self.store) as store, suppress(InputError):  # no model, or none before
                command(store, name)

        killed_at(write, work) if write else work()
        self._note_champion([action])

    @rule(config=configs)
    def run(self, config):
        self._note(Outcome(self._start(config)).record.run)

    @rule(config=configs, early=st.booleans())
    def run_until(self, config, early):
        until = {"kto": "bref", "monet": "stage1"} if early else LAST_STAGE
        self._note(Outcome(self._start(config, until[config[0]])).record.run)

    @rule(config=configs, write=st.integers(1, 60))
    def kill_a_run(self, config, write):
        killed_at(write, lambda: Outcome(self._start(config)))
        for found in invoke("status")["runs"]:
            self._note(found["run"])

    @precondition(lambda self: self.runs)
    @rule(which=st.integers(0, 9), write=st.none() | st.integers(1, 30))
    def retry(self, which, write):
        run = self.runs[-1 - which % len(self.runs)]
        if write:
            killed_at(write, lambda: retry(self.store, run))
        else:
            retry(self.store, run)
        self._note(run)

    @precondition(lambda self: self.expected)
    @rule(which=st.integers(0, 9))
    def pin(self, which):
        name = sorted(self.expected)[which % len(self.expected)]
        pin = invoke("pin", name, f"v{len(self.expected)}")["name"]
        self.expected[pin] = self.expected[name]

    @precondition(lambda self: self.runs)
    @rule(flags=st.sampled_from([(), ("--older-than=0",), ("--older-than=0",)]))
    def gc(self, flags):
        invoke("store", "gc", *flags)
        self.runs = [found["run"] for found in invoke("status")["runs"]]

    @precondition(lambda self: self.runs)
    @rule()
    def verify(self):
        damaged = invoke("store", "verify", "--repair")["damaged"]
        # A kill may leave a run's folder without its first record.
        assert [d for d in damaged if not d["problem"].endswith("run.json is missing")] == []

    @precondition(lambda self: self.runs)
    @rule()
    def move(self):
        self._live_in(self.home.rename(self.folder / f"home-{next(self.moves)}"))

    @precondition(lambda self: self.expected)
    @rule(which=st.integers(0, 9))
    def export(self, which):
        name = sorted(self.expected)[which % len(self.expected)]
        invoke("export", name, folder := self.folder / "exported")
        assert load_file(folder / "model.safetensors")
        assert opened(str(folder), self.store) == self.expected[name]
        shutil.rmtree(folder)

    @invariant()
    def every_name_opens_the_model_that_its_run_reported(self):
        assert {name: opened(name, self.store) for name in self.expected} == self.expected
        if champion := self.expected.get("kto@champion"):
            assert opened(str(self.folder / "served"), self.store) == champion


@pytest.mark.slow
def test_every_name_opens_the_model_that_its_run_reported(tmp_path, llada, vlm):
    (tmp_path / "monet").mkdir()
    recipes = {
        "kto": kto_settings(tmp_path / "kto", llada),
        "monet": monet_settings(tmp_path / "monet", vlm("own:qwen3_vl")),
    }
    recipes["kto"]["data"]["eval"] = str(write_rows(tmp_path / "eval.jsonl", kto_rows(12, seed=1)))
    recipes["kto"]["promote"] = {"when": "not_worse", "tolerance": 0.6}
    for found in recipes.values():  # a rank's loader is forked too, which is slow and not at issue
        found["compute"] = {"loader_workers": 0}
    size = settings(
        max_examples=int(os.environ.get("HISTORIES", 4)),
        stateful_step_count=16,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: History(recipes, tmp_path), settings=size)

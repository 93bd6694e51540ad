"""One run from an empty store to its end, through a seeded series of faults."""

import json
import os
import re
import time
from collections import deque
from contextlib import suppress
from functools import partial
from pathlib import Path
from random import Random

import psutil
import torch
from safetensors.torch import load_file

from tests.soak import faults
from tests.soak.hooks import Hooks
from tests.soak.machine import Disk
from tests.support import warm
from tests.support.cli import is_gone, wait_for
from vlmcore.config.loading import build_config
from vlmcore.errors import DamagedError
from vlmcore.steps.opening import step_kinds
from vlmcore.store.champions import Champions
from vlmcore.store.garbage import collect_garbage
from vlmcore.store.leases import Lease
from vlmcore.store.root import Store
from vlmcore.store.runs import DONE, Runs

MOST_EVENTS = {"prepare": {"write": 12}, "train": {"write": 10, "compute": 80}}
MOST_EVENTS["promote"] = {"write": 30}
ON_A_DEVICE = {"write": 4, "compute": 8}


class Trial:
    """Without a `server`, each command starts its embedded one. It sweeps any `rates`."""

    def __init__(self, folder, config, rates, server, seed):
        self.folder, self.inputs, self.server = folder, config.parent, server
        (folder / "tmp").mkdir(parents=True)
        self.random, self.disk = Random(seed), Disk(folder / "disk")
        self.store = self.disk.folder / "store"
        self._settings = json.loads(config.read_text())
        # Most faults meet a sweep's first run, so each rate is to have its turn there.
        grid = f"train.learning_rate={','.join(self.random.sample(rates, len(rates)))}"
        command = ["sweep", config, grid, "--halving"] if rates else ["run", config]
        self._rates, self._arguments = rates, [*command, "--json", f"store.path={self.store}"]
        if "promote" in self._settings:
            self._arguments.append(f"promote.export={self.disk.folder / 'served'}")
        self._environment = os.environ | {"TMPDIR": str(folder / "tmp")}
        self._environment |= {"PREFECT_API_URL": server.api} if server else {}
        self._twin, self._started, self._most = None, 0, 0
        self.struck, self.is_exact, self.twins = [], True, []

    def run(self, most_faults):
        """Returns the weights that the run ends with."""
        self._most = most_faults
        plan, damaged = deque(self._plan() if most_faults else ()), 0
        while True:
            fault, undo = self._attempt(plan)
            report, said = self._ending(self.command, self._started - bool(self._twin))
            if undo:
                undo()
            self._require_nothing_running()
            if self.command.poll() == 0:
                self._require_no_temporary_files()
                if "promote" in self._settings:
                    self._require_one_champion()
                return weights_of(report)
            if damaged and re.search(faults.DAMAGED, said):
                damaged -= 1
            elif not (fault and fault.message == faults.KILLED):
                assert fault and re.search(fault.message, said), f"{self.struck}: {said}"
                if fault.needs != "mounts":
                    self._require_no_temporary_files()
            while len(self.struck) + len(plan) < self._most and self.random.random() < 0.5:
                if name := faults.damage(self.store, self.random):
                    self.struck.append((name, "between commands"))
                    damaged += 1

    def start_twin(self, overrides):
        self._twin = (self._start(overrides, warm.Fork), overrides)
        known = {record.flow_run for record in Runs(Store(self.store)).all()}
        wait_for(lambda: {r.flow_run for r in Runs(Store(self.store)).all()} - known, every=0.2)

    def close(self):
        faults.kill(*self._processes())
        self.disk.close()

    def _plan(self):
        steps = step_kinds(build_config(self._settings))
        have = {None, "shared server" if self.server else "own server"}
        have |= {"mounts"} if self.disk.is_mounted else set()
        # A sweep's later runs would take the changed images for their own, as they should.
        have |= {"images"} if any(self.inputs.glob("*.png")) and not self._rates else set()
        possible = [fault for fault in faults.LIVE if fault.needs in have]
        last = self.random.choice([fault for fault in possible if fault.comes_last])
        others, plan = [fault for fault in possible if not fault.comes_last], []
        dealt = self.random.sample(others, min(len(others), self._most * 2 // 3))
        names = list(steps)
        for fault in (last, *dealt):
            if not (open_to_it := [name for name in names if steps[name] in fault.kinds]):
                continue
            # Once `prepare` has got through, no later command gives its faults a chance.
            weights = [{"prepare": 0.2, "promote": 4}.get(name, 1) for name in open_to_it]
            drawn = self.random.choices(open_to_it, weights, k=2 if fault is last else 1)
            step = max(drawn, key=names.index)
            if fault is last:
                names = names[: names.index(step) + 1]
            events = MOST_EVENTS.get(steps[step], ON_A_DEVICE)
            event = "compute" if fault.effect else self.random.choice(list(events))
            moment = {"id": len(plan), "step": step, "event": event, "effect": fault.effect}
            moment["count"] = self.random.randint(1, events[event])
            moment["rank"] = str(self.random.randrange(self._settings["compute"]["devices"]))
            plan.append((fault, moment))
        return sorted(plan, key=lambda p: (list(steps).index(p[1]["step"]), p[0].comes_last))

    def _attempt(self, plan):
        """Run the command until it ends, or a fault strikes that may end it."""
        self._twin = None
        how = partial(warm.Fork, first=Hooks) if self._most else warm.start_cold
        self.command = self._start((), how)
        self._arm(plan)
        while self.command.poll() is None:
            time.sleep(0.1)
            if claim := next(self.folder.glob("reached-*"), None):
                fault, moment = plan.popleft()
                self.struck.append((fault.name, f"{moment['step']}, in mid-{moment['event']}"))
                self.is_exact &= not fault.regroups
                undo = fault.strike(self, psutil.Process(int(claim.name.partition("-")[2])))
                claim.unlink()
                if self._twin:
                    self._finish_beside_twin()
                elif fault.message:
                    return fault, undo
                else:
                    self._arm(plan)
            elif plan and self._has_passed(plan[0][1]["step"]):
                with suppress(FileNotFoundError):  # it has been reached after all
                    (self.folder / "armed.json").unlink()
                    plan.popleft()
                    self._arm(plan)
        return None, None

    def _arm(self, plan):
        if plan:
            (self.folder / "draft.json").write_text(json.dumps(plan[0][1]))
            (self.folder / "draft.json").replace(self.folder / "armed.json")

    def _has_passed(self, step):
        running = [r for r in Runs(Store(self.store)).all() if r.state == "running"]
        return any(record.step(step).state in DONE for record in running)

    def _finish_beside_twin(self):
        twin, overrides = self._twin
        while twin.poll() is None or self.command.poll() is None:
            with suppress(DamagedError):  # a damaged run record stops it, as it should
                collect_garbage(Store(self.store))
            time.sleep(1)
        report, said = self._ending(twin, self._started)
        assert twin.poll() == 0 or re.search(faults.DAMAGED, said), f"{self.struck}: {said}"
        if twin.poll() == 0 and not overrides:
            self.twins.append(weights_of(report))

    def _start(self, overrides, how):
        self._started += 1
        output, log = (self.folder / f"{self._started}.{kind}" for kind in ("json", "log"))
        return how([*self._arguments, *overrides], output, log, self.folder, self._environment)

    def _ending(self, command, number):
        """Its report, and its message."""
        status, log = command.wait(300), (self.folder / f"{number}.log").read_text()
        assert "Traceback" not in log and status in (0, 1, 2, -9), f"{self.struck}: {log}"
        if status == -9:
            return None, ""
        report = json.loads((self.folder / f"{number}.json").read_text())
        return report, report["error"] or ""

    def _processes(self):
        """Those that this trial's commands started, known by its folder."""
        return [
            process
            for process in psutil.process_iter(["cwd", "environ"])
            # A fork shows its parent's first environment, and a new program may work elsewhere.
            if process.info["cwd"] == str(self.folder)
            or (process.info["environ"] or {}).get("TMPDIR") == self._environment["TMPDIR"]
            if not is_gone(process)
        ]

    def _require_nothing_running(self):
        with suppress(AssertionError):
            wait_for(lambda: not self._processes(), seconds=30, every=0.1)
        assert [process.cmdline() for process in self._processes()] == [], self.struck
        for path in self.store.glob("leases/*"):
            with Lease(path) as lease:
                wait_for(lease.try_acquire, seconds=10)  # a dying process closes its files last

    def _require_one_champion(self):
        champions = Champions(Store(self.store))
        models = [change.model for change in champions.read("soak").history]
        assert models and len(set(models)) == len(models), self.struck
        served = {"model": self.disk.folder / "served"}, {"model": self.store / models[-1]}
        torch.testing.assert_close(*map(weights_of, served), atol=0, rtol=0)

    def _require_no_temporary_files(self):
        left = [*self.store.rglob(".tmp-*"), *(self.folder / "tmp").iterdir()]
        assert not left, f"{self.struck}: {left}"


def weights_of(report):
    """Of a run's model, or of a sweep's best."""
    files = Path(report.get("runs", [report])[0]["model"]).glob("*.safetensors")
    return {name: weight for file in files for name, weight in load_file(file).items()}

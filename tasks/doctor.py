"""Checking the nodes and ranks that a run would get, by starting them as its steps are started."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from vlmcore.config.loading import build_config
from vlmcore.config.run import Config
from vlmcore.doctor.cards import Cards, check_driver
from vlmcore.doctor.devices import LINKS
from vlmcore.doctor.findings import SKIPPED, Finding, failed, worst
from vlmcore.doctor.host import NODE_CHECKS
from vlmcore.doctor.patient import patient_settings, write_patient
from vlmcore.doctor.strategies import RANK_CHECKS
from vlmcore.errors import VlmflowError
from vlmcore.hardware import DriverError, Hardware, find_hardware
from vlmcore.steps.train import Train
from vlmcore.store.files import entries, remove
from vlmcore.store.leases import Lease
from vlmcore.store.root import Store
from vlmflow.tasks.compute.checkup import findings_of
from vlmflow.tasks.launchers.placing import holding_devices, launched
from vlmflow.tasks.prepare import prepare
from vlmflow.tasks.runs.inputs import RunInputs
from vlmflow.tasks.runs.run import Run
from vlmflow.tasks.services.progress import progress

CHECKS = (*NODE_CHECKS, *RANK_CHECKS)
STALL_MINUTES = 4
_CPU_RANKS = 2

log = logging.getLogger(__name__)


@contextmanager
def scratch_store(folder: Path) -> Iterator[Store]:
    """A store inside the user's, so on its file system. Its logs stay until the next is made."""
    with Lease(folder / "in-use").acquire():
        for other in (other for other in entries(folder.parent) if other != folder):
            if (other / "in-use").exists() and not Lease(other / "in-use").is_taken():
                remove(other)
        try:
            yield Store(folder)
        finally:
            for name in ("patient", "data", "tables", "models"):
                remove(folder / name)


def check_machine(config: Config, scratch: Store) -> tuple[str, dict[str, Finding]]:
    """The devices in words, and the findings. Only `compute` and `model.dtype` are read."""
    try:
        run = _patient_run(config, scratch)
    except DriverError:
        driver = check_driver(Cards.here(Hardware(1, 0)))
        return "no device", dict.fromkeys(CHECKS, SKIPPED) | {"driver": driver}
    found: dict[str, list[Finding]] = {}
    try:
        with run:
            prepare(run, "prepare")
            cause = _follow(run, found)
    except VlmflowError as error:
        cause = str(error)
    findings = {name: worst(found[name]) for name in CHECKS if name in found}
    expected = dict.fromkeys(NODE_CHECKS, 1) | dict.fromkeys(RANK_CHECKS, _most(found))
    unfinished = [name for name in CHECKS if len(found.get(name, ())) < expected[name]]
    if unfinished and not any(own.state == "failed" for own in findings.values()):
        # The ranks meet before their first check.
        name = "collectives" if unfinished[0] == RANK_CHECKS[0] else unfinished[0]
        hint = LINKS if name in RANK_CHECKS else "Check that the nodes start, and share store.path."
        logs = f"The logs are in {run.folder / 'logs'}"
        findings[name] = failed(cause or "its processes ended without a word", f"{hint} {logs}")
    return str(run.hardware), {name: findings.get(name, SKIPPED) for name in CHECKS}


def _most(found: dict[str, list[Finding]]) -> int:
    return max(1, *(len(found.get(name, ())) for name in RANK_CHECKS))


def _patient_run(config: Config, scratch: Store) -> Run:
    compute: dict[str, Any] = config.compute.model_dump(mode="json", exclude_defaults=True)
    if not (compute.get("devices") or find_hardware(config.compute).gpus):
        compute["devices"] = _CPU_RANKS
    compute["stall_minutes"] = min(STALL_MINUTES, config.compute.stall_minutes or STALL_MINUTES)
    if compute.get("strategy") == "single":
        del compute["strategy"]
    folder, ranks = scratch.root / "patient", find_hardware(type(config.compute)(**compute)).count
    write_patient(folder, ranks)
    settings = patient_settings(folder, ranks) | {"compute": compute}
    settings["model"] = {"path": str(folder / "model"), "dtype": config.model.dtype}
    return Run.start(RunInputs.of(build_config(settings | {"store": {"path": str(scratch.root)}})))


def _follow(run: Run, found: dict[str, list[Finding]]) -> str | None:
    """Fills `found` as it goes, since a stall ends it. Returns why the nodes stopped early."""
    model = run.recipe.step("train", Train).job().entry.folder
    with (
        run.step("train") as step,
        holding_devices(run, step),
        launched(run, step, model=model, checkup=True) as launcher,
        progress("doctor", "check", len(CHECKS)) as bar,
    ):
        has_ended, count = False, 0
        while not has_ended:
            has_ended = launcher.has_ended()
            with suppress(FileNotFoundError):
                found |= findings_of(launcher.attempt) if launcher.attempt else {}
            if count < (count := sum(map(len, found.values()))):
                bar.set(len(found))
        return launcher.cause()

"""`vlmflow doctor`: proves this machine's devices and strategies, and two steps of a config."""

import json
import secrets
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

from vlmcore.config.loading import build_config, load_config
from vlmcore.config.placement import find_placement
from vlmcore.config.run import Config
from vlmcore.data.sources import find_files
from vlmcore.doctor.findings import SKIPPED, Finding, failed, passed
from vlmcore.errors import InputError, VlmflowError
from vlmcore.hardware import GIB
from vlmcore.hashing import digest
from vlmcore.store.root import Store
from vlmflow.cli.options import Overrides
from vlmflow.cli.output import Json, Output
from vlmflow.cli.reports import Report
from vlmflow.cli.terminal import show_line, show_table
from vlmflow.tasks.compute.copies import Copies
from vlmflow.tasks.compute.fork_server import fork_server

_OF_THE_MACHINE = ("compute.", "store.path=", "model.dtype=")
_COLOURS = {"passed": "green", "warning": "yellow", "skipped": "dim", "failed": "red"}
_NEARLY_FULL = 0.95


def doctor(
    config: Annotated[str | None, typer.Argument(help="Also take two steps of this one.")] = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Prove this machine's devices and strategies, in minutes. Each failure says what to do."""
    changes = overrides or []
    if config and "=" in config and not Path(config).exists():
        changes, config = [config, *changes], None
    with Output(as_json, _show) as output:
        loaded = load_config(Path(config), changes) if config else _of_the_machine(changes)
        if config:
            if loaded.recipe in ("predict", "evaluate"):
                raise InputError(f"{loaded.recipe} trains nothing. Leave the config out.")
            find_files(loaded.data)
        output.report = _on_one_copy(loaded, tries_it=bool(config))
    if not output.report["passed"]:
        raise typer.Exit(1)


def _of_the_machine(changes: list[str]) -> Config:
    if others := [own for own in changes if not own.strip().startswith(_OF_THE_MACHINE)]:
        raise InputError(f"{others[0]}: without a config, give compute, store.path or model.dtype")
    unused = {"recipe": "sft", "model": {"path": "unused"}, "data": {"train": "unused"}}
    return build_config(unused, changes)


def _on_one_copy(config: Config, tries_it: bool) -> Report:
    placement = find_placement(config.compute)
    name = digest(placement.launch)[:12] if placement.kind == "copies" else secrets.token_hex(6)
    folder = config.store.folder / "doctor" / name
    if placement.kind != "copies":
        return _examine(config, tries_it, folder)
    copies = Copies(Store(folder), config.compute)
    if placement.index:
        return json.loads(copies.follow())
    return json.loads(copies.lead(lambda: json.dumps(_examine(config, tries_it, folder))))


def _examine(config: Config, tries_it: bool, folder: Path) -> Report:
    with fork_server(config):
        return _findings(config, tries_it, folder)


def _findings(config: Config, tries_it: bool, folder: Path) -> Report:
    from vlmflow.tasks.doctor import check_machine, scratch_store
    from vlmflow.tasks.trial import try_config

    trial = None
    with scratch_store(folder) as scratch:
        devices, findings = check_machine(config, scratch)
        if tries_it and any(own.state == "skipped" for own in findings.values()):
            findings["two steps"] = SKIPPED
        elif tries_it:
            try:
                findings["two steps"] = _judged(trial := try_config(config, scratch))
            except VlmflowError as error:
                remedy = "Change the config as that says, and run this again."
                findings["two steps"] = failed(str(error), remedy)
    return {
        "passed": all(own.state in ("passed", "warning") for own in findings.values()),
        "devices": devices,
        "checks": [{"name": name, **asdict(own)} for name, own in findings.items()],
        "trial": trial,
    }


def _judged(trial: Report) -> Finding:
    peak, memory = trial["peak_memory_bytes"], trial["device_memory_bytes"]
    detail = (
        f"its {trial['rows']} longest rows took {peak / GIB:.1f} of {memory / GIB:.1f} GiB a "
        f"device. The whole run would take about {_duration(trial['seconds'])}"
    )
    if peak > _NEARLY_FULL * memory:
        return Finding("warning", detail, "That is close. Lower compute.pack_tokens.")
    return passed(detail)


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _show(report: Report) -> None:
    show_line(f"On {report['devices']}", "bold")
    rows: list[tuple[object, ...]] = []
    for check in report["checks"]:
        detail = f"{check['where']}: {check['detail']}" if check["where"] else check["detail"]
        state = Text(check["state"], _COLOURS[check["state"]])
        rows.append((check["name"], state, "\n".join(filter(None, (detail, check["remedy"])))))
    for step in report["trial"]["steps"] if report["trial"] else ():
        detail = _duration(step["seconds"])
        if "steps" in step:
            detail += (
                f" for {step['steps']:,} steps under {step['strategy']}. Its peak was "
                f"{step['peak_memory_bytes'] / GIB:.1f} GiB, and `plan` allows "
                f"{step['memory_bytes'] / GIB:.1f}"
            )
        rows.append((f"  {step['name']}", "", detail))
    show_table(None, rows)
    names = [check["name"] for check in report["checks"] if check["state"] == "failed"]
    show_line(f"Failed: {', '.join(names)}" if names else "Ready.", "red" if names else "green")

"""A workload that checks its nodes and ranks in place of training. Each notes what it finds."""

from dataclasses import asdict
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from vlmcore.doctor.findings import Finding
from vlmcore.hardware import Hardware
from vlmcore.store.files import entries
from vlmcore.store.journal import Journal
from vlmflow.tasks.compute.workload import Attempt, Workload

if TYPE_CHECKING:
    from torch import device as Device

    from vlmcore.steps.recipe import Recipe

TIMEOUT = timedelta(seconds=120)  # for a collective. A link that is down should not cost hours.
_PREFIX = "findings-"


def check_this_node(workload: Workload, attempt: Attempt, hardware: Hardware, name: str) -> None:
    from vlmcore.doctor.host import check_node

    dtype = workload.spec.record.config["model"]["dtype"]
    for check, finding in check_node(hardware, dtype, workload.owner.path):
        _note(attempt, f"node {name}", check, finding)


def check_this_rank(
    workload: Workload, attempt: Attempt, recipe: "Recipe[Any]", device: "Device"
) -> None:
    from vlmcore.doctor.strategies import check_rank
    from vlmcore.steps.train import Train
    from vlmcore.train.ranks import own_rank

    job = recipe.step(workload.step, Train).job()
    for check, finding in check_rank(job, recipe.config.compute, device):
        _note(attempt, f"rank {own_rank()}", check, finding)


def _note(attempt: Attempt, where: str, check: str, finding: Finding) -> None:
    journal = Journal(attempt.folder / f"{_PREFIX}{where.replace(' ', '-')}")
    journal.append({"check": check, "finding": asdict(finding) | {"where": where}})


def findings_of(attempt: Attempt) -> dict[str, list[Finding]]:
    found: dict[str, list[Finding]] = {}
    for path in (path for path in entries(attempt.folder) if path.name.startswith(_PREFIX)):
        for entry in Journal(path).read():
            found.setdefault(entry["check"], []).append(Finding(**entry["finding"]))
    return found

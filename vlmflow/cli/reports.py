"""The JSON that `run`, `retry` and `status` print. Its keys are public."""

from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from typing import Any

from vlmcore.store.champions import CHAMPION, Champions
from vlmcore.store.files import size_of
from vlmcore.store.garbage import models_of
from vlmcore.store.journal import Journal
from vlmcore.store.names import Names
from vlmcore.store.root import Store
from vlmcore.store.runs import DONE, GATE, KILLED, RunRecord, Runs, StepRecord
from vlmflow.tasks.compute.slurm import job_state, log_tail
from vlmflow.tasks.reporting.results import headline_of, result_of, scores_of
from vlmflow.tasks.services.addresses import mlflow_link

Report = dict[str, Any]
_RECENT_STEPS = 20


def run_report(store: Store, run: str) -> Report:
    runs = Runs(store)
    record = Names(store).find(run)
    tasks: dict[str, list[Report]] = {}
    for name, task in runs.tasks(record).items():
        tasks.setdefault(name.partition("/")[0], []).append(task)
    steps = []
    for step in record.steps:
        shown = step.model_dump(
            exclude={"curves", "failed_rows", "busy_seconds", "memory"}, exclude_none=True
        )
        if step.rows_computed is not None:
            shown |= {
                "tasks": tasks.get(step.name, []),
                "failed_rows": [*step.failed_rows.values()],
            }
        if step.state == "running" and (now := _progress(step)):
            shown["progress"] = now
        if step.job and step.state not in DONE:
            shown["job"]["log_tail"] = log_tail(step.job["log"])
            if record.error == KILLED and (state := job_state(step.job["id"])):
                shown["job"]["state"] = str(state)  # a step's own job goes on without its run
        steps.append(shown)
    scores = scores_of(record)
    nothing_read = {
        "rows": {"read": 0, "kept": 0, "rejected": 0},
        "rejected": [],
        "unread_keys": {},
    }
    return {
        **_summary(record),
        **record.model_dump(include={"mlflow_run", "mlflow_experiment", "mlflow_uri"}),
        "mlflow_url": mlflow_link(record),
        "prefect_url": record.prefect_url,
        "store": str(store.root),
        "verdict": scores.get("verdict"),
        "result": result_of(record),
        "promotion": _promotion(store, record),
        "warnings": scores.get("warnings", []),
        **(record.data_report or nothing_read),
        "other_rows": record.other_reports,
        "steps": steps,
    } | (_history(store, run.partition("@")[0]) if run.endswith(f"@{CHAMPION}") else {})


def unchanged_report(store: Store, run: str) -> Report:
    """That run's, for a command which found its work done, and so computed and promoted nothing."""
    report = run_report(store, run)
    for step in report["steps"]:
        step["state"] = "reused"
        if "rows_computed" in step:
            stored = step["rows_computed"] + step.get("rows_reused", 0)
            step |= {"rows_computed": 0, "rows_reused": stored, "tasks": []}
    if report["promotion"]["promoted"]:
        report["promotion"] |= {"promoted": False, "reason": f"Nothing is new since {run}."}
    return report | {"unchanged": True}


def _promotion(store: Store, record: RunRecord) -> Report:
    decision = Champions(store).decision_on(record)
    if record.promotion:
        return decision
    why = "it has no name, is of a sweep, or has promote.when: never"
    if record.steps[-1].name == GATE:
        why = "it has not got that far"
    elif "eval" not in record.prepared:
        why = "no rows are held out"
    reason = f"The gate did not judge this run, since {why}."
    return {"promoted": False, "champion": decision["champion"], "reason": reason}


def _history(store: Store, name: str) -> Report:
    title = Champions(store).read(name)
    changes = [x.model_dump(mode="json") | {"forced": x.action == "forced"} for x in title.history]
    return {"history": changes, "export": next(reversed(title.exports), None)}


def runs_report(store: Store, newest: int | None = None) -> Report:
    records = Runs(store).all()
    shown = records[-newest:] if newest else records
    runs = [_summary(record) | {"bytes": _size(store, record)} for record in shown]
    return {"runs": runs} | ({"older": older} if (older := len(records) - len(shown)) else {})


def _size(store: Store, record: RunRecord) -> int:
    """Of its own models, with their checkpoints. Tables are shared, and `store ls` has them."""
    return sum(size_of(store.root / entry) for entry in models_of(record))


def _progress(step: StepRecord) -> Report | None:
    """The loss and the pace are the means of the latest steps."""
    entries = Journal(Path(step.curves)).read() if step.curves else []
    latest = [entry for entry in entries if "loss" in entry.get("train", ())][-_RECENT_STEPS:]
    if not (latest and step.planned_steps):
        return None
    # The median, since an interruption may lie between two steps.
    gaps = [b["time"] - a["time"] for a, b in pairwise(latest)] or [latest[0]["busy_seconds"]]
    return {
        "step": latest[-1]["step"],
        "steps": step.planned_steps,
        "loss": fmean(entry["train"]["loss"] for entry in latest),
        "seconds_left": round(median(gaps) * (step.planned_steps - latest[-1]["step"])),
    }


def _summary(record: RunRecord) -> Report:
    names = ("run", "state", "error", "created", "finished", "model")
    fields = record.model_dump(mode="json", include=set(names))
    own = {"recipe": record.config["recipe"], "outcome": record.outcome, "title": record.title}
    own["held_back"] = record.is_held_back
    return {name: fields[name] for name in names} | own | headline_of(record)

"""Keeps MLflow in step with a run's record and curves.

The files are the truth, and each pass sends what MLflow lacks. So an outage stops nothing and
loses nothing, and a resumed run repeats no point.
"""

import json
import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from threading import Event, Thread
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag

from tasks.environment import embedded_tracking_uri, tracking_uri
from vlmcore.config.loading import flatten
from vlmcore.config.store import home
from vlmcore.errors import describe, redact
from vlmcore.store.journal import Entry, Journal
from vlmcore.store.leases import Lease
from vlmcore.store.runs import DONE, RunRecord, StepRecord

_SECONDS_BETWEEN_PASSES = 3
_STEPS_A_CALL = 25  # MLflow takes 1,000 metrics in one call

log = logging.getLogger(__name__)


class Tracker:
    def __init__(
        self, record: RunRecord, lock: AbstractContextManager[Any], save: Callable[[], None]
    ) -> None:
        self._record, self._lock, self._save = record, lock, save
        self._stop = Event()
        self._thread = Thread(target=self._follow, name="tracker", daemon=True)
        self._client: Any = None
        self._runs: dict[str, _MlflowRun] = {}
        self._trouble: str | None = None

    def start(self) -> None:
        self._thread.start()

    def finish(self) -> None:
        self._stop.set()
        self._thread.join()
        self._try_pass()
        if self._trouble:
            log.warning(
                "MLflow lacks part of this run. `vlmflow retry %s` sends it.", self._record.run
            )

    def _follow(self) -> None:
        self._try_pass()
        while not self._stop.wait(_SECONDS_BETWEEN_PASSES):
            self._try_pass()

    def _try_pass(self) -> None:
        try:
            self._pass()
            self._trouble = None
        except Exception as error:  # whatever MLflow does, training goes on
            if not self._trouble:
                log.warning(
                    "sending to MLflow failed, and will be tried again: %s", describe(error)
                )
            self._trouble = describe(error)
            self._runs.clear()  # what it holds is read afresh once it is back

    def _pass(self) -> None:
        with self._lock:
            record = self._record.model_copy(deep=True)
        parent = self._open(record, None)
        parent.update(_settings(record), _tags(record), _final_metrics(record))
        for step in record.steps:
            if step.curves:
                child = self._open(record, step)
                child.update(_settings(record), _step_tags(step, ""), {})
                child.send_curves(Path(step.curves), step.keys.get("held_out"))
                child.set_state(step.state)
            if step.samples:
                parent.send_table(f"{step.name}/samples.json", step.samples)
            for path in step.files or ():
                parent.send_file(path, step.name)
        parent.set_state(record.state)

    def _open(self, record: RunRecord, step: StepRecord | None) -> "_MlflowRun":
        name = f"{record.run}/{step.name}" if step else record.run
        if name not in self._runs:
            experiment = self._experiment(record.config)
            tags = {"vlmflow.run": name}
            if step:
                tags["mlflow.parentRunId"] = self._runs[record.run].id
            # Found by its tag, in case a kill came before its id was saved.
            found = self._client.search_runs([experiment], f"tags.`vlmflow.run` = '{name}'")
            run = found[0] if found else self._client.create_run(experiment, None, tags, name)
            self._runs[name] = _MlflowRun(self._client, run)
            with self._lock:
                (
                    self._record.step(step.name) if step else self._record
                ).mlflow_run = run.info.run_id
                self._record.mlflow_experiment = experiment
                self._record.mlflow_uri = redact(tracking_uri())
                self._save()
        return self._runs[name]

    def _experiment(self, config: dict[str, Any]) -> str:
        name = config["tracking"]["experiment"] or config["recipe"]
        # Two processes that create the database at once crash one of them.
        with Lease(home() / "mlflow-start.lock").acquire():
            self._client = self._client or MlflowClient(tracking_uri())
            if found := self._client.get_experiment_by_name(name):
                if found.lifecycle_stage == "deleted":  # its name stays taken, and takes no runs
                    self._client.restore_experiment(found.experiment_id)
                return found.experiment_id
            embedded = tracking_uri() == embedded_tracking_uri()
            artifacts = (home() / "mlflow-artifacts").as_uri() if embedded else None
            return self._client.create_experiment(name, artifacts)


class _MlflowRun:
    """One MLflow run, and what it is known to hold."""

    def __init__(self, client: Any, run: Any) -> None:
        self._client, self.id, self._status = client, run.info.run_id, run.info.status
        self._params, self._tags, self._metrics = run.data.params, run.data.tags, run.data.metrics
        self._sent: set[str] = set()
        self._curves: Journal | None = None
        self._last_step: dict[str, int] = {}

    def update(
        self, params: dict[str, str], tags: dict[str, str], metrics: dict[str, float]
    ) -> None:
        # A param cannot change, so one that a retry changed is given as a tag.
        changed = {k: v for k, v in params.items() if self._params.get(k, v) != v}
        tags = tags | {f"retry.{name}": value for name, value in changed.items()}
        params = {name: value for name, value in params.items() if name not in self._params}
        tags = {name: value for name, value in tags.items() if self._tags.get(name) != value}
        metrics = {name: x for name, x in metrics.items() if self._metrics.get(name) != x}
        if params or tags or metrics:
            self._client.log_batch(
                self.id,
                [
                    Metric(name, value, int(time.time() * 1000), 0)
                    for name, value in metrics.items()
                ],
                [Param(*pair) for pair in params.items()],
                [RunTag(*pair) for pair in tags.items()],
            )
        self._params |= params
        self._tags |= tags
        self._metrics |= metrics

    def send_curves(self, path: Path, held_out: str | None) -> None:
        if self._curves is None:
            self._curves = Journal(path)
            # Every entry of a kind has the same metrics, so one of them tells its last step.
            held_out_metric = min((n for n in self._metrics if n.startswith("eval/")), default=None)
            for kind, name in (("train", "learning_rate"), ("eval", held_out_metric)):
                history = self._client.get_metric_history(self.id, name) if name else ()
                self._last_step[kind] = max((point.step for point in history), default=0)
        entries = [e for e in self._curves.read_new() if e.get("held_out", held_out) == held_out]
        for start in range(0, len(entries), _STEPS_A_CALL):
            batch = entries[start : start + _STEPS_A_CALL]
            if points := [point for entry in batch for point in self._new_points(entry)]:
                self._client.log_batch(self.id, points)

    def _new_points(self, entry: Entry) -> list[Any]:
        kind = "train" if "train" in entry else "eval"
        if entry["step"] <= self._last_step[kind]:
            return []
        self._last_step[kind] = entry["step"]
        prefix, when = "" if kind == "train" else "eval/", int(entry["time"] * 1000)
        return [Metric(prefix + name, x, when, entry["step"]) for name, x in entry[kind].items()]

    def send_table(self, name: str, rows: list[dict[str, Any]]) -> None:
        if name not in self._sent and name not in self._tags.get("mlflow.loggedArtifacts", ""):
            self._client.log_table(
                self.id, {key: [row[key] for row in rows] for key in rows[0]}, name
            )
        self._sent.add(name)

    def send_file(self, path: str, folder: str) -> None:
        if path not in self._sent:
            self._client.log_artifact(self.id, path, folder)
        self._sent.add(path)

    def set_state(self, state: str) -> None:
        status = "FINISHED" if state in DONE else "FAILED" if state == "failed" else "RUNNING"
        if status == self._status:
            return
        if status == "RUNNING":
            self._client.update_run(self.id, status)
        else:
            self._client.set_terminated(self.id, status)
        self._status = status


def _text(value: Any) -> str:
    return redact(value if isinstance(value, str) else json.dumps(value))[:6000]


def _settings(record: RunRecord) -> dict[str, str]:
    settings = {key: value for key, value in record.config.items() if key != "tracking"}
    return {name: _text(value) for name, value in flatten(settings).items()}


def _tags(record: RunRecord) -> dict[str, str]:
    tags = {
        "model": record.model,
        "error": record.error or "",
        "source.folder": record.source["folder"],
        "source.revision": record.source["revision"],
        "source.weights": record.source["weights"],
    }
    own = {f"vlmflow.{name}": _text(value) for name, value in tags.items() if value is not None}
    for step in record.steps:
        own |= _step_tags(step, f"{step.name}.")
    return record.config["tracking"]["tags"] | own


def _step_tags(step: StepRecord, prefix: str) -> dict[str, str]:
    tags = {"state": step.state, "output": step.output, "key": step.keys or None}
    tags |= {
        name: (step.compute or {}).get(name) for name in ("strategy", "devices", "pack_tokens")
    }
    return {f"vlmflow.{prefix}{k}": _text(v) for k, v in flatten(tags).items() if v is not None}


def _final_metrics(record: RunRecord) -> dict[str, float]:
    metrics = {f"rows/{name}": count for name, count in record.data_report.get("rows", {}).items()}
    for step in record.steps:
        if step.state in DONE:
            counts = step.model_dump(include={"rows_computed", "rows_reused"}, exclude_none=True)
            metrics |= {f"{step.name}/{k}": x for k, x in (counts | (step.last or {})).items()}
            group = "eval" if step.name == "evaluate" else step.name
            metrics |= {f"{group}/{name}": x for name, x in (step.metrics or {}).items()}
    return metrics

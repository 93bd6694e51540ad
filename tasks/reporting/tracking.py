"""Keeps MLflow in step with a run's record and curves.

The files are the truth, and each pass sends what MLflow lacks. So an outage stops nothing and
loses nothing, and a resumed run repeats no point. Each part is sent by itself, so that one which
MLflow refuses holds back no other.
"""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, RunTag
from pydantic_core import to_json

from vlmcore.config.keys import flatten
from vlmcore.errors import RunError, describe, redact
from vlmcore.store.files import draft_file
from vlmcore.store.journal import Entry, Journal
from vlmcore.store.runs import DONE, RunRecord, StepRecord, outcome_of
from vlmflow.tasks.reporting.champion_page import headline
from vlmflow.tasks.reporting.markdown import escape
from vlmflow.tasks.reporting.results import final_metrics, flat_settings, scores_of
from vlmflow.tasks.services.addresses import (
    embedded_artifacts_uri,
    embedded_tracking_uri,
    mlflow_starting_lease,
    tracking_uri,
)
from vlmflow.tasks.services.mlflow_database import follow_moved_home

_METRICS_A_CALL = 1000  # MLflow's limit
_LONGEST_TAG = 8000  # and another
_TABLES = "mlflow.loggedArtifacts"  # the tag that lists a run's tables


class Tracker:
    """Each `send` gives MLflow whatever it still lacks."""

    def __init__(
        self,
        record: RunRecord,
        usage: Path,
        lock: AbstractContextManager[Any],
        save: Callable[[], None],
    ) -> None:
        self._record, self._usage, self._lock, self._save = record, usage, lock, save
        self._client: Any = None
        self._runs: dict[str, _MlflowRun] = {}
        self._unsent: dict[str, str] = {}  # why each artifact's upload failed

    def send(self) -> None:
        """Raises the first failure, after trying everything."""
        with self._lock:
            record = self._record.model_copy(deep=True)
        failures = []
        try:
            for part in self._parts(record):
                try:
                    part()
                except Exception as error:
                    failures.append(error)
        except Exception as error:  # MLflow has no run to send to
            failures.append(error)
        if failures:
            self._runs.clear()  # what MLflow holds is read afresh
            raise failures[0]

    def _parts(self, record: RunRecord) -> Iterator[Callable[[], None]]:
        parent, settings = self._open(record, None), _settings(record)
        yield partial(parent.send_params, settings)
        for step in record.steps:
            if step.curves:
                child = self._open(record, step)
                yield partial(child.send_params, settings)
                yield partial(child.send_tags, _step_tags(step, ""))
                yield partial(child.send_series, Path(step.curves), partial(_all_curves, step))
                yield partial(child.set_state, step.state, step.error)
                yield partial(parent.send_series, Path(step.curves), partial(_main_curve, step))
        own, users = _tags(record), record.config["tracking"]["tags"]
        yield partial(parent.send_tags, own)
        yield partial(parent.send_tags, {k: v for k, v in users.items() if k not in own})
        yield partial(parent.send_metrics, final_metrics(record))
        yield partial(parent.send_inputs, _inputs(record))
        yield partial(parent.send_series, self._usage, lambda x: flatten(x["usage"], "system/"))
        yield partial(parent.set_state, record.state, record.error)
        # Artifacts go to another server, which may take minutes to fail. So they come last, and
        # one that has failed waits for the run's end.
        for name, upload in _artifacts(parent, record, self._usage).items():
            if name not in self._unsent or record.state != "running":
                yield partial(self._upload, name, upload)
        yield partial(parent.send_tags, {"vlmflow.unsent": _text("; ".join(self._unsent.values()))})

    def _upload(self, name: str, upload: Callable[[], None]) -> None:
        try:
            upload()
        except Exception as error:
            self._unsent[name] = f"{name} was not uploaded: {describe(error)}"
            raise RunError(self._unsent[name]) from error
        self._unsent.pop(name, None)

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
        with mlflow_starting_lease().acquire():
            embedded = tracking_uri() == embedded_tracking_uri()
            if not self._client:
                self._client = MlflowClient(tracking_uri())
                if embedded:
                    follow_moved_home()
            if found := self._client.get_experiment_by_name(name):
                if found.lifecycle_stage == "deleted":  # its name stays taken, and takes no runs
                    self._client.restore_experiment(found.experiment_id)
                return found.experiment_id
            artifacts = embedded_artifacts_uri() if embedded else None
            # The tag opens the experiment at its runs, and not at MLflow's pages for traces.
            kind = {"mlflow.experimentKind": "custom_model_development"}
            return self._client.create_experiment(name, artifacts, kind)


class _MlflowRun:
    """One MLflow run, and what it is known to hold."""

    def __init__(self, client: Any, run: Any) -> None:
        self._client, self.id, self._status = client, run.info.run_id, run.info.status
        self._params, self._tags, self._metrics = run.data.params, run.data.tags, run.data.metrics
        self._sent: set[str] = set()
        self._journals: dict[Path, Journal] = {}
        self._last_step = {point.key: point.step for point in run.data.to_proto().metrics}

    def send_params(self, params: dict[str, str]) -> None:
        if new := {name: value for name, value in params.items() if name not in self._params}:
            self._client.log_batch(self.id, params=[Param(*pair) for pair in new.items()])
            self._params |= new
        # A param cannot change, so one that a retry changed is given as a tag.
        self.send_tags({f"retry.{k}": v for k, v in params.items() if self._params[k] != v})

    def send_tags(self, tags: dict[str, str]) -> None:
        if new := {name: value for name, value in tags.items() if self._tags.get(name) != value}:
            self._client.log_batch(self.id, tags=[RunTag(*pair) for pair in new.items()])
            self._tags |= new

    def send_metrics(self, metrics: dict[str, float]) -> None:
        if new := {name: x for name, x in metrics.items() if self._metrics.get(name) != x}:
            now = int(time.time() * 1000)
            self._client.log_batch(self.id, [Metric(*pair, now, 0) for pair in new.items()])
            self._metrics |= new

    def send_series(self, path: Path, pick: Callable[[Entry], dict[str, float]]) -> None:
        """Send what `pick` finds in each entry of a journal, from each metric's last step on."""
        points = self._new_points(self._journals.setdefault(path, Journal(path)), pick)
        while batch := list(islice(points, _METRICS_A_CALL)):
            self._client.log_batch(self.id, batch)

    def _new_points(
        self, journal: Journal, pick: Callable[[Entry], dict[str, float]]
    ) -> Iterator[Any]:
        for entry in journal.read_new():
            for name, value in pick(entry).items():
                if entry["step"] > self._last_step.get(name, 0):
                    self._last_step[name], self._metrics[name] = entry["step"], value
                    yield Metric(name, value, int(entry["time"] * 1000), entry["step"])

    def send_inputs(self, inputs: list[Any]) -> None:
        if inputs and "inputs" not in self._sent:  # MLflow ignores one that it has
            self._client.log_inputs(self.id, inputs)
            self._sent.add("inputs")

    def send_table(self, name: str, rows: list[dict[str, Any]], beside: Path) -> None:
        """As `log_table` does, whose own temporary folder nothing would clear after a kill."""
        if name not in self._sent and name not in (listed := self._tags.get(_TABLES, "[]")):
            table = {"columns": [*rows[0]], "data": [[row[x] for x in rows[0]] for row in rows]}
            with draft_file(beside, Path(name).name, to_json(table, inf_nan_mode="null")) as path:
                self._client.log_artifact(self.id, str(path), str(Path(name).parent))
            with suppress(ValueError):  # MLflow has cut a long list short
                listed = json.dumps([*json.loads(listed), {"path": name, "type": "table"}])
            if len(listed) <= _LONGEST_TAG:
                self.send_tags({_TABLES: listed})
        self._sent.add(name)

    def send_file(self, path: str, folder: str) -> None:
        if path not in self._sent:
            self._client.log_artifact(self.id, path, folder)
        self._sent.add(path)

    def set_state(self, state: str, error: str | None) -> None:
        failed = (
            "KILLED"
            if outcome_of("failed", error) in ("cancelled", "killed", "stopped")
            else "FAILED"
        )
        status = "FINISHED" if state in DONE else failed if state == "failed" else "RUNNING"
        if status == self._status:
            return
        if status == "RUNNING":
            self._client.update_run(self.id, status)
        else:
            self._client.set_terminated(self.id, status)
        self._status = status


def _artifacts(run: _MlflowRun, record: RunRecord, beside: Path) -> dict[str, Callable[[], None]]:
    """How to upload each, by its name in MLflow."""
    uploads: dict[str, Callable[[], None]] = {}
    for step in record.steps:
        # A training's come as it goes, and each is sent once.
        for number, rows in groupby(step.samples or (), lambda sample: sample.get("step")):
            name = f"{step.name}/samples{f'-step-{number:06}' if number else ''}.json"
            uploads[name] = partial(run.send_table, name, list(rows), beside)
        written = [step.written] if step.written and Path(step.written).is_file() else []
        for path in (*written, *(step.files or ())):
            uploads[f"{step.name}/{Path(path).name}"] = partial(run.send_file, path, step.name)
    return uploads


def _text(value: Any) -> str:
    return redact(value if isinstance(value, str) else json.dumps(value))[:6000]


def _settings(record: RunRecord) -> dict[str, str]:
    """A param cannot change, so what is unset waits until `prepare` has resolved the defaults."""
    is_resolved, settings = bool(record.prepared), flat_settings(record).items()
    return {name: _text(x) for name, x in settings if is_resolved or x not in (None, {})}


def _tags(record: RunRecord) -> dict[str, str]:
    scores = scores_of(record)
    tags = {
        "verdict": scores.get("verdict"),
        "warnings": " ".join(scores["warnings"]) if scores else None,
        "model": record.model,
        "promoted": record.promotion and record.promotion["promoted"],
        "promotion": record.promotion and record.promotion["reason"],
        "error": record.error or "",
        "source.folder": record.source["folder"],
        "source.revision": record.source["revision"],
        "source.weights": record.source["weights"],
    }
    own = {f"vlmflow.{name}": _text(value) for name, value in tags.items() if value is not None}
    for step in record.steps:
        own |= _step_tags(step, f"{step.name}.")
    gate = record.promotion and headline(record.title, record.promotion)
    lines = gate, scores.get("verdict"), *scores.get("warnings", ())
    note = [escape(line) for line in lines if line]
    note += [f"[Open this run in Prefect]({record.prefect_url})"] * bool(record.prefect_url)
    if note:
        own["mlflow.note.content"] = "\n\n".join(note)
    return own


def _step_tags(step: StepRecord, prefix: str) -> dict[str, str]:
    tags = {"state": step.state, "output": step.output, "key": step.keys or None}
    tags |= {
        name: (step.compute or {}).get(name) for name in ("strategy", "devices", "pack_tokens")
    }
    return {f"vlmflow.{prefix}{k}": _text(v) for k, v in flatten(tags).items() if v is not None}


def _all_curves(step: StepRecord, entry: Entry) -> dict[str, float]:
    if not step.owns(entry):
        return {}
    return entry.get("train", {}) | flatten(entry.get("eval", {}), "eval/")


def _main_curve(step: StepRecord, entry: Entry) -> dict[str, float]:
    """On the run itself, so that comparing runs compares their curves."""
    own = entry.get("train", {})
    return {f"{step.name}/{name}": own[name] for name in ("loss", "reward") if name in own}


def _inputs(record: RunRecord) -> list[Any]:
    inputs = []
    for split, folder in record.prepared.items():
        data = record.config["data"]
        sources = [redact(source) for source in data[split] or data["train"]]
        share = f"-{split}-{data['eval_share']}" if data.get("eval_share") else ""
        dataset = Dataset(
            name=", ".join(Path(source).name for source in sources)[:500],
            digest=Path(folder).parent.name[:10] + Path(folder).name[:10] + share[:16],
            source_type="local",
            source=json.dumps({"uri": ", ".join(sources)[:5000]}),
            profile=json.dumps({"num_rows": record.data_report["rows"][split]}),
        )
        inputs.append(DatasetInput(dataset, [InputTag("mlflow.data.context", split)]))
    return inputs

"""Run records: what a run resolved, planned and has done so far."""

import secrets
from contextlib import suppress
from datetime import UTC, datetime
from difflib import get_close_matches
from operator import not_
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from vlmcore.config.operation import SWEEP_TAG
from vlmcore.errors import DamagedError, InputError
from vlmcore.store.files import entries, read_manifest, write_manifest
from vlmcore.store.journal import Journal
from vlmcore.store.leases import Lease
from vlmcore.store.moving import moved_record
from vlmcore.store.root import Store

State = Literal["pending", "waiting", "running", "completed", "reused", "failed"]
DONE = ("completed", "reused")
GATE = "promote"  # the step that follows the scoring
INTERRUPTED = "it was interrupted"
KILLED = "its process ended without warning"
UNFINISHED = "it has still to"  # how the error of an attempt that only left work over begins
STOPPED = "its sweep stopped it"  # and that of one which `--halving` left behind


def outcome_of(state: str, error: str | None) -> str:
    """A state as people are told it. `failed` stands for every way in which work is left."""
    if state != "failed":
        return state
    if (error or "").startswith(UNFINISHED):
        return "unfinished"
    if (error or "").startswith(STOPPED):
        return "stopped"
    return {INTERRUPTED: "cancelled", KILLED: "killed"}.get(error or "", state)


class StepRecord(BaseModel):
    """One step's state, keys and results."""

    name: str
    state: State = "pending"
    error: str | None = None
    rows_computed: int | None = None
    rows_reused: int | None = None
    rows_computed_earlier: int | None = None  # by the run's earlier attempts
    busy_seconds: float | None = None  # that its workers spent on those rows, between them
    planned_steps: int | None = None
    resumed_from: int | None = None  # the step after which training last went on
    saved_after: int | None = None  # the step at which it was cancelled, until it goes on
    failed_rows: dict[str, str] = Field(default_factory=dict)  # the reason, by row key
    output: str | None = None
    keys: dict[str, str] = Field(default_factory=dict)
    curves: str | None = None
    compute: dict[str, Any] | None = None
    memory: dict[str, int] | None = None  # bytes `planned`, and of a `device` that it really got
    first: dict[str, float] | None = None
    last: dict[str, float] | None = None
    metrics: dict[str, float] | None = None
    best: dict[str, Any] | None = None  # under `train.keep_best`, the step that was kept
    scores: dict[str, Any] | None = None  # the headline metric, with intervals and a verdict
    samples: list[dict[str, Any]] | None = None
    files: list[str] | None = None
    written: str | None = None  # a file of the user's own, outside the store
    mlflow_run: str | None = None
    job: dict[str, str] | None = None  # its Slurm job's `id`, `state` and `log`

    @property
    def rows_ever_computed(self) -> int:
        return (self.rows_computed or 0) + (self.rows_computed_earlier or 0)

    def owns(self, entry: dict[str, Any]) -> bool:
        """Runs that share a model share its curves, but each has its own held-out rows."""
        return "held_out" not in entry or entry["held_out"] == self.keys.get("held_out")


class RunRecord(BaseModel):
    """All that is needed to show a run, or to go on with it."""

    run: str
    identity: str
    config: dict[str, Any]
    source: dict[str, Any]
    pins: dict[str, Any] | None = None  # what its other names stood for. Older records lack it.
    steps: list[StepRecord]
    is_trial: bool = Field(False, exclude_if=not_)  # of `doctor`: two steps, on the longest rows
    state: State = "pending"
    error: str | None = None
    created: datetime = Field(default_factory=lambda: datetime.now(UTC))
    started: datetime | None = None  # when `run` last began it. A retry leaves this.
    finished: datetime | None = None
    made: datetime | None = None  # when it first ended with its recipe's last model
    prepared: dict[str, str] = Field(default_factory=dict)
    data_report: dict[str, Any] = Field(default_factory=dict)
    other_reports: dict[str, Any] = {}  # on the rows of earlier stages, and of `retain`
    entries: list[str] = Field(default_factory=list)
    model: str | None = None
    inherited: list[tuple[str, float | None]] = []  # earlier models' rows, with their `eval_share`
    terms: str | None = None  # of its gate: the rules, and the guards' rows
    promotion: dict[str, Any] | None = None  # what the gate decided
    mlflow_run: str | None = None
    mlflow_experiment: str | None = None
    mlflow_uri: str | None = None
    flow_run: str | None = None  # Prefect's id for the latest attempt
    earlier_flow_runs: list[str] = Field(default_factory=list)
    prefect_url: str | None = None
    seconds: float | None = None  # in all its attempts that lived to say so

    @property
    def name(self) -> str:
        """As in `NAME@latest`."""
        return self.config["name"] or self.config["recipe"]

    @property
    def title(self) -> str:
        return title_of(self.config)

    @property
    def scoring(self) -> StepRecord:
        """The step that has its results."""
        return next(step for step in reversed(self.steps) if step.name != GATE)

    @property
    def stages(self) -> dict[str, dict[str, Any]]:
        """A pipeline's earlier ones, each with its `config`, `source`, `pins` and `prepared`."""
        return (self.pins or {}).get("stages", {})

    @property
    def stage_pins(self) -> list[dict[str, Any]]:
        return [stage["pins"] for stage in self.stages.values()]

    @property
    def recency(self) -> datetime:
        """Of the runs that have `made` a model, the most recent is `NAME@latest`."""
        return self.started or self.made or self.created

    @property
    def outcome(self) -> str:
        return outcome_of(self.state, self.error)

    @property
    def is_held_back(self) -> bool:
        return bool(self.promotion and self.promotion["held_back"])

    @property
    def is_finished(self) -> bool:
        return self.state == "completed" and all(step.state in DONE for step in self.steps)

    @property
    def rows_failed(self) -> int:
        return sum(len(step.failed_rows) for step in self.steps)

    def step(self, name: str) -> StepRecord:
        return next(step for step in self.steps if step.name == name)

    def continue_from(self, earlier: "RunRecord") -> None:
        """Take over an unfinished run's name, and its place in MLflow."""
        self.run, self.created, self.entries = earlier.run, earlier.created, earlier.entries
        self.mlflow_run, self.mlflow_uri = earlier.mlflow_run, earlier.mlflow_uri
        self.flow_run, self.earlier_flow_runs = earlier.flow_run, earlier.earlier_flow_runs
        self.seconds = earlier.seconds
        known = {step.name: step for step in earlier.steps}  # another release may have had others
        for step, before in ((step, known[step.name]) for step in self.steps if step.name in known):
            step.mlflow_run, step.resumed_from = before.mlflow_run, before.resumed_from
            step.rows_computed_earlier = before.rows_ever_computed or None

    def begin_attempt(self, flow_run: str, link: str) -> None:
        others = dict.fromkeys([*self.earlier_flow_runs, self.flow_run])
        self.earlier_flow_runs = [other for other in others if other and other != flow_run]
        self.flow_run, self.prefect_url = flow_run, link

    def give_up_pages_of(self, other: "RunRecord") -> None:
        taken = {other.flow_run, *other.earlier_flow_runs}
        self.earlier_flow_runs = [own for own in self.earlier_flow_runs if own not in taken]

    def conclude(self, whole: bool) -> None:
        """After an attempt that raised nothing. One task alone may leave the run unfinished."""
        left = [step.name for step in self.steps if step.state not in DONE]
        if left and not whole:
            self.state, self.error = "failed", f"{UNFINISHED} run {', '.join(left)}"
        else:
            self.state = "completed"
        self.note_model(datetime.now(UTC))

    def note_model(self, moment: datetime | None) -> None:
        """A later attempt, however it ends, does not move `NAME@latest` to this run or away."""
        scoring = ("generate", "judge", "evaluate", GATE)
        trained = all(step.state in DONE for step in self.steps if step.name not in scoring)
        if self.model and trained and self.state == "completed":
            self.made = self.made or moment

    def fail(self, cause: str) -> None:
        self.state, self.error = "failed", cause
        for step in self.steps:
            if step.state in ("running", "waiting"):
                step.state, step.error = "failed", cause


def title_of(config: dict[str, Any]) -> str:
    """As in `NAME@champion`. A sweep's runs go by the name in its config."""
    sweep = config["tracking"]["tags"].get(SWEEP_TAG, "")
    return sweep.rpartition("-sweep-")[0] or config["name"] or config["recipe"]


class Runs:
    """A store's run records, and the folder of each."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._root = store.root / "runs"

    def folder(self, run: str) -> Path:
        return self._root / run

    def lease(self, run: str) -> Lease:
        """Held by the process that is carrying the run out."""
        return self._store.lease(f"runs/{run}")

    def nodes_lease(self, run: str, shared: bool = False) -> Lease:
        """Shared by the nodes that work for the run, which in a Slurm job outlive its process."""
        return self._store.lease(f"nodes/{run}", shared)

    def new_id(self, name: str) -> str:
        while self.folder(run := f"{name}-{secrets.token_hex(2)}").exists():
            pass
        return run

    def save(self, record: RunRecord) -> None:
        write_manifest(self.folder(record.run) / "run.json", record.model_dump(mode="json"))

    def load(self, run: str) -> RunRecord:
        known = [folder.name for folder in entries(self._root)]
        if run not in known:
            hint = "".join(f" Did you mean {name}?" for name in get_close_matches(run, known, 1))
            raise InputError(f"there is no run {run!r} in {self._store.root}.{hint}")
        return self._read(run)

    def all(self) -> list[RunRecord]:
        """Every run that can be read, oldest first."""
        records = []
        for folder in entries(self._root):
            with suppress(DamagedError):
                records.append(self._read(folder.name))
        return sorted(records, key=lambda record: record.created)

    def latest(self, name: str) -> RunRecord | None:
        """The run whose model `name@latest` means. A damaged record that may be it is an error."""
        made = []
        for folder in (x for x in entries(self._root) if x.name.rpartition("-")[0] == name):
            try:
                if (record := self._read(folder.name)).made:
                    made.append(record)
            except DamagedError as error:
                if (folder / "run.json").exists():
                    raise DamagedError(
                        f"{error}, and may be {name}@latest. `vlmflow store verify --repair` "
                        "removes it, and its config run again finds its model."
                    ) from None
        return max(made, key=lambda record: record.recency, default=None)

    def shard_plan(self, run: str, step: str) -> Journal:
        """The step's tasks, each with its `name`, `table` and row `keys`. It only ever grows."""
        return Journal(self.folder(run) / "plans" / f"{step}.jsonl")

    def usage_journal(self, run: str) -> Journal:
        return Journal(self.folder(run) / "usage.jsonl")

    def task_journal(self, run: str) -> Journal:
        return Journal(self.folder(run) / "tasks.jsonl")

    def tasks(self, record: RunRecord) -> dict[str, dict[str, Any]]:
        """Each task's newest state, by name."""
        tasks = {entry["name"]: entry for entry in self.task_journal(record.run).read()}
        for task in tasks.values():
            if task["state"] == "running" and record.state != "running":
                task.update(state="failed", error=record.error)
        return tasks

    def _read(self, run: str) -> RunRecord:
        alive = self.lease(run).is_taken()
        fields = read_manifest(self.folder(run) / "run.json")
        record = RunRecord.model_validate(moved_record(fields, self._store.root))
        if "made" not in fields:  # format 1
            record.note_model(record.finished)
        if record.state == "running" and not alive and not self.lease(run).is_taken():
            record.fail(KILLED)
        return record

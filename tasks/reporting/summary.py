"""A run's summary as Markdown: what failed and how to repair it, each step, and the data."""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from vlmcore.config.store import default_store
from vlmcore.errors import DamagedError
from vlmcore.store.champions import Champions
from vlmcore.store.root import Store
from vlmcore.store.runs import DONE, RunRecord, Runs, StepRecord, outcome_of
from vlmflow.tasks.compute.slurm import log_tail
from vlmflow.tasks.reporting.champion_page import decision_summary
from vlmflow.tasks.reporting.data_summary import data_summary
from vlmflow.tasks.reporting.markdown import Link, block, escape, table, wrapped_block
from vlmflow.tasks.reporting.results import scores_of
from vlmflow.tasks.reporting.score_tables import scores_summary
from vlmflow.tasks.reporting.step_details import BEFORE_AND_AFTER, before_and_after, step_details
from vlmflow.tasks.runs.watchdog import STACKS
from vlmflow.tasks.services.addresses import flow_run_link, form_link, mlflow_link

_FINISH = "Finish the run"
_ROWS_SHOWN, _CELL_CHARACTERS = 20, 300
_STACK_CHARACTERS = 30_000


def own_store(store: Store) -> dict[str, str]:
    """What a form must be told of it."""
    return {} if store.root == default_store() else {"store": str(store.root)}


class Summary:
    """The text of a run's page."""

    def __init__(
        self, store: Store, record: RunRecord, retry_deployment: object, gate: Sequence[Link] = ()
    ) -> None:
        self._runs, self._record, self._own_store = Runs(store), record, own_store(store)
        self._champions = Champions(store)
        self._retry, self._gate_links = retry_deployment, gate

    def headline(self) -> str:
        if self._record.is_held_back:
            return "Why it was held back, and the rows that got worse"
        if self._record.outcome == "failed":
            return "What failed, and how to repair it"
        if self._record.state == "failed":
            return "What is done, and how to finish the rest"
        return "Each step, what was reused, and the data report"

    def origins(self) -> dict[str, str]:
        failed = self._failed[:_ROWS_SHOWN]
        return {f"The rows of {t['name']}": t["origin"] for t in failed if "origin" in t}

    def _retries(self) -> dict[str, dict[str, str]]:
        """The ways to go on after a failure, each with its parameters for the retry form."""
        run = {"run": self._record.run} | self._own_store
        alone = {
            _run_alone(task): run | {"task": task["name"]} for task in self._failed[:_ROWS_SHOWN]
        }
        return alone | {_FINISH: run}

    def text(self) -> str:
        record = self._record
        parts = [
            f"## {escape(record.run)}: {'held back' if record.is_held_back else record.outcome}"
        ]
        parts += self._promotion()
        parts += scores_summary(scores_of(record))
        if changes := before_and_after(record.scoring.metrics or {}):
            parts.append(table(BEFORE_AND_AFTER, changes))
        if record.earlier_flow_runs:
            attempts = enumerate([*record.earlier_flow_runs, record.flow_run], 1)
            links = (str(Link(f"attempt {n}", flow_run_link(str(own)))) for n, own in attempts)
            parts.append(f"This is the run as it is now, after {', '.join(links)}.")
        if link := mlflow_link(record):
            parts.append(f"[Open this run in MLflow]({link})")
        if self._retry:
            parts += self._failure()
        steps = [(x.name, outcome_of(x.state, x.error), self._details(x)) for x in record.steps]
        parts += ["### Steps", table(("Step", "State", "Details"), steps)]
        for step in record.steps:
            if step.job and step.state not in DONE and (lines := log_tail(step.job["log"])):
                parts += [f"The end of {escape(step.job['log'])}:", block("\n".join(lines))]
        if record.model:
            parts += ["The model is in", block(record.model), *self._latest()]
        for written in filter(None, (step.written for step in record.steps)):
            parts += ["The rows are in", block(written)]
            if first := (record.scoring.samples or [])[:_ROWS_SHOWN]:
                cells = ([_shortened(str(cell)) for cell in row.values()] for row in first)
                parts += ["### The first answers", table(list(first[0]), cells)]
        if record.data_report:
            parts += data_summary(record.data_report)
        for name, report in record.other_reports.items():
            parts += data_summary(report, escape(f"Data of {name}"))
        return "\n\n".join(parts)

    def _promotion(self) -> list[str]:
        if not (record := self._record).promotion:
            return []
        reason, *details = decision_summary(record.title, self._champions.decision_on(record))
        links = " · ".join(map(str, self._gate_links))
        return [reason, links, *details, "### Against the starting model"]

    def _latest(self) -> list[str]:
        record = self._record
        with suppress(DamagedError):
            if record.made and (latest := self._runs.latest(record.name)):
                which = "this run" if latest.run == record.run else f"the newer run {latest.run}"
                return [escape(f"When this page was written, {record.name}@latest meant {which}.")]
        return []

    @cached_property
    def _tasks(self) -> list[dict[str, Any]]:
        return list(self._runs.tasks(self._record).values())

    @cached_property
    def _failed(self) -> list[dict[str, Any]]:
        return [t for t in self._tasks if outcome_of(t["state"], t.get("error")) == "failed"]

    def _failure(self) -> list[str]:
        links = {
            label: Link(label, form_link(self._retry, **parameters))
            for label, parameters in self._retries().items()
        }
        parts = [] if self._failed else [wrapped_block(self._record.error or "")]
        for task in self._failed[:_ROWS_SHOWN]:
            rows = f" on {escape(task['origin'])}" if "origin" in task else ""
            parts += [
                f"**{escape(task['name'])}** failed{rows}:",
                wrapped_block(task["error"]),
                f"**{links[_run_alone(task)]}**",
            ]
        if (more := len(self._failed) - _ROWS_SHOWN) > 0:
            parts.append(f"{more:,} more tasks failed.")
        options = [f"--{name}={value}" for name, value in self._own_store.items()]
        command = shlex.join(["vlmflow", "retry", self._record.run, *options])
        parts += [
            f"**{links[_FINISH]}**, which does only what is left. In a shell:",
            block(command),
        ]
        if (stacks := self._runs.folder(self._record.run) / "logs" / STACKS).exists():
            parts += ["### Stack traces", block(stacks.read_text()[:_STACK_CHARACTERS])]
        return parts

    def _details(self, step: StepRecord) -> str:
        tasks = [task for task in self._tasks if task["name"].startswith(f"{step.name}/")]
        return "; ".join(step_details(step.model_dump(exclude_none=True), tasks))


def _shortened(text: str) -> str:
    return text if len(text) <= _CELL_CHARACTERS else f"{text[:_CELL_CHARACTERS]}…"


def _run_alone(task: dict[str, Any]) -> str:
    return f"Run {task['name']} alone"

"""A run's page in the Prefect UI: its progress, its summary and its loss curves, as artifacts."""

import logging
import re
import time
from base64 import b64encode
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any
from uuid import UUID

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.client.schemas.filters import ArtifactFilter
from prefect.exceptions import ObjectNotFound
from prefect.runtime import flow_run
from prefect.states import Completed

from vlmcore.store.champions import Champions
from vlmcore.store.root import Store
from vlmcore.store.runs import DONE, RunRecord
from vlmflow.tasks.reporting.champion_page import (
    headline,
    nights_summary,
    page_key,
    plot_nights,
    standing,
)
from vlmflow.tasks.reporting.markdown import Link, escape
from vlmflow.tasks.reporting.plots import main_curve, panel, plot_curves, stages
from vlmflow.tasks.reporting.summary import Summary, own_store
from vlmflow.tasks.services.addresses import artifact_link, form_link, mlflow_link
from vlmflow.tasks.services.progress import Bar

RETRY = "retry"
_SECONDS_BETWEEN_PLOTS = 30
_ATTEMPTS = 100  # whose pages are kept current

log = logging.getLogger(__name__)


class Artifacts:
    """A flow run's artifacts, each of which is updated in place, also by a later attempt."""

    def __init__(self, identifier: str) -> None:
        self.flow_run = UUID(identifier)
        self._shown: dict[str, tuple[Any, str]] = {}
        self.ids: dict[str | None, UUID] = {}

    def show(self, client: SyncPrefectClient, key: str, kind: str, data: Any, about: str) -> None:
        if not self._shown:
            own = ArtifactFilter.model_validate({"flow_run_id": {"any_": [self.flow_run]}})
            self.ids = {found.key: found.id for found in client.read_artifacts(artifact_filter=own)}
        if key not in self.ids:
            new = ArtifactCreate(
                key=key, type=kind, data=data, description=about, flow_run_id=self.flow_run
            )
            self.ids[key] = client.create_artifact(new).id
        elif self._shown.get(key) != (data, about):
            client.update_artifact(self.ids[key], ArtifactUpdate(data=data, description=about))
        self._shown[key] = (data, about)


class Page:
    """It is drawn on every attempt of the run, or else on the flow run `only`."""

    def __init__(
        self, store: Store, record: RunRecord, lock: AbstractContextManager[Any], only: str = ""
    ) -> None:
        self._store, self._record, self._lock = store, record, lock
        self._artifacts = Artifacts(only or str(record.flow_run))
        self._earlier = [] if only else list(map(Artifacts, record.earlier_flow_runs[-_ATTEMPTS:]))
        self._plotted = -float("inf")
        self._logged: set[str] = set()

    def draw(self) -> None:
        with self._lock:
            record = self._record.model_copy(deep=True)
        with get_client(sync_client=True) as client:
            retry = _deployment(client, RETRY) if record.state == "failed" else None
            gate = [*_gate_links(client, self._store, record)] if record.promotion else []
            summary = Summary(self._store, record, retry, gate)
            text, about, progress = summary.text(), summary.headline(), _progress(record)
            picture = self._plot(record)
            for artifacts in (self._artifacts, *self._earlier):
                if artifacts is self._artifacts or _catch_up(client, artifacts.flow_run, record):
                    artifacts.show(client, "summary", "markdown", text, about)
                    artifacts.show(client, "progress", "progress", *progress)
                    if picture:
                        artifacts.show(client, "loss", "image", picture, "The loss at each step")
        # The page opens at its log. That cannot be changed later, so it offers no repair itself.
        decision = record.promotion and Champions(self._store).decision_on(record)
        lines = {"The gate": headline(record.title, decision)} if decision else {}
        lines |= {"Summary": artifact_link(self._artifacts.ids["summary"])}
        lines |= {"MLflow": link} if (link := mlflow_link(record)) else {}
        lines |= summary.origins() if retry else {}
        for label, text in lines.items():
            if label not in self._logged:
                self._logged.add(label)
                log.info("%s: %s", label, text, extra={"for_page": True})

    def _plot(self, record: RunRecord) -> str | None:
        is_fresh = time.monotonic() - self._plotted < _SECONDS_BETWEEN_PLOTS
        if record.state == "running" and is_fresh:
            return None
        panels = {
            panel(step, entries): {
                "training rows": main_curve(step, entries),
                "held-out rows": main_curve(step, entries, "eval"),
            }
            for step, entries in stages(record)
        }
        if not panels:
            return None
        self._plotted = time.monotonic()
        return as_data_uri(plot_curves(panels))


def _gate_links(client: SyncPrefectClient, store: Store, record: RunRecord) -> Iterator[Link]:
    nights = artifact_link(_lasting(client, page_key(record.title), "image"))
    yield Link(f"Every night of {record.title}", nights)
    if record.is_held_back:
        form = form_link(
            _deployment(client, "promote"), run=record.run, force=True, **own_store(store)
        )
        yield Link("Promote it all the same", form)


def draw_champion(store: Store, name: str) -> None:
    """A name's page is its plot, which links to its tables."""
    champions = Champions(store)
    nights = [*{night["run"]: night for night in champions.nights(name).read()}.values()]
    with get_client(sync_client=True) as client:
        rollback = form_link(_deployment(client, "rollback"), name=name, **own_store(store))
        title, plot = champions.read(name), _lasting(client, page_key(name), "image")
        tables = _lasting(client, f"{page_key(name)}-history", "markdown")
        links = [Link("Each champion and each night", artifact_link(tables))]
        links += [Link("Roll it back", rollback)] * (len(title.line) > 1)
        about = " · ".join([standing(title), *(f"**{link}**" for link in links)])
        picture, text = as_data_uri(plot_nights(nights)), nights_summary(title, nights)
        client.update_artifact(plot, ArtifactUpdate(data=picture, description=about))
        client.update_artifact(tables, ArtifactUpdate(data=text, description=standing(title)))


def _lasting(client: SyncPrefectClient, key: str, kind: str) -> UUID:
    """An artifact that belongs to no flow run, and keeps its address."""
    own = ArtifactFilter.model_validate({"key": {"any_": [key]}})
    if found := client.read_artifacts(artifact_filter=own):
        return min(found, key=lambda artifact: str(artifact.created)).id
    return client.create_artifact(ArtifactCreate(key=key, type=kind, data="")).id


def _catch_up(client: SyncPrefectClient, earlier: UUID, record: RunRecord) -> bool:
    """An earlier attempt stops looking failed once the run is done. False if Prefect lacks it."""
    try:
        state = client.read_flow_run(earlier).state
    except ObjectNotFound:
        return False
    if record.is_finished and state and state.is_final() and not state.is_completed():
        name = "Repaired" if state.is_failed() else "Resumed"
        message = f"A later attempt finished this run. This one had ended so: {state.message}"
        client.set_flow_run_state(earlier, Completed(name=name, message=message), force=True)
    return True


def name_page(run: str) -> None:
    """After the run. Prefect makes up names of two words, and any other was typed in the form."""
    before = flow_run.name or ""
    if before == run or before.endswith(f"({run})"):
        return
    is_typed = before and not re.fullmatch(r"[a-z]+-[a-z]+", before.lower())
    with get_client(sync_client=True) as client:
        client.set_flow_run_name(flow_run.id, f"{before} ({run})" if is_typed else run)
    message = "This page, %s, shows the run %s. The setting `name` names a run and its model."
    log.info(message, before, run, extra={"for_page": True})


def as_data_uri(png: bytes) -> str:
    return f"data:image/png;base64,{b64encode(png).decode()}"


def _progress(record: RunRecord) -> tuple[float, str]:
    """In percent, with each step counting the same."""
    done: float = sum(step.state in DONE for step in record.steps)
    about = f"{done} of {len(record.steps)} steps done"
    if bar := Bar.current:
        done += bar.done / bar.total if bar.total else 0
        about = escape(f"{bar.name}: {bar.status}")
    return round(min(100, 100 * done / len(record.steps)), 1), about


def _deployment(client: SyncPrefectClient, name: str) -> UUID:
    try:
        return client.read_deployment_by_name(f"{name}/{name}").id
    except ObjectNotFound:  # registering it later keeps this id, and so the page's links
        return client.create_deployment(
            client.create_flow_from_name(name),
            name,
            description="This works once `vlmflow serve` or `vlmflow deploy` has run.",
        )

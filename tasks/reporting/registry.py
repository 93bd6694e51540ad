"""MLflow's model registry: a version for each champion, and the alias `champion` on the present."""

from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from mlflow import MlflowClient, pyfunc
from mlflow.models import Model

from vlmcore.errors import DamagedError, InputError, redact
from vlmcore.store.champions import CHAMPION, Champions, Change, Title
from vlmcore.store.files import draft_file, remove
from vlmcore.store.moving import hub_name
from vlmcore.store.root import Store
from vlmcore.store.runs import RunRecord, Runs
from vlmflow.tasks.reporting.markdown import escape
from vlmflow.tasks.reporting.publishing import exported, write_export
from vlmflow.tasks.reporting.tracking import Tracker
from vlmflow.tasks.services.addresses import (
    embedded_artifacts_uri,
    mlflow_starting_lease,
    tracking_uri,
)

_LOADER = "vlmflow.api.mlflow_model"  # stored in every version, so it never changes
_MODEL_TAG = "vlmflow.model"


def register_champions(store: Store, name: str) -> None:
    """Gives the registry whatever it lacks."""
    champions = Champions(store)
    with store.lease(f"registry/{name}").acquire():
        if not (champion := (title := champions.read(name)).champion):
            return
        with mlflow_starting_lease().acquire():
            client = MlflowClient(tracking_uri())
            if not client.search_registered_models(f"name = '{name}'"):
                client.create_registered_model(name, description="The champions of vlmflow's gate.")
        found = client.search_model_versions(f"name = '{name}'")
        versions = {version.tags.get(_MODEL_TAG): version for version in found}
        stored = [*champions.still_stored(title.history)]
        for change in (change for change in stored if change.model not in versions):
            with suppress(*[InputError, DamagedError] * (change.model != champion.model)):
                versions[change.model] = _register(client, store, title, change)
        client.set_registered_model_alias(name, CHAMPION, versions[champion.model].version)
        for model in {change.model for change in title.history} - {x.model for x in stored}:
            # The embedded server shares the store's disk, and so its bound.
            if (old := versions.get(model)) and old.source.startswith(embedded_artifacts_uri()):
                remove(Path(url2pathname(urlsplit(old.source).path)))
                client.delete_model_version(name, old.version)


def _register(client: Any, store: Store, title: Title, change: Change) -> Any:
    record = Champions(store).record_of(change)
    run, scratch = _mlflow_run(store, record), Champions(store).root / title.name / ".upload"
    try:
        remove(scratch)
        client.log_artifacts(run, str(_files(store, title, change, record, scratch)), CHAMPION)
    finally:
        remove(scratch)
    pyfunc.add_to_model(model := Model(run_id=run), _LOADER)
    with draft_file(scratch, "MLmodel", model.to_yaml().encode()) as path:
        client.log_artifact(run, str(path), CHAMPION)
    source = f"{client.get_run(run).info.artifact_uri}/{CHAMPION}"
    tags = {_MODEL_TAG: change.model, "vlmflow.run": change.run, "vlmflow.action": change.action}
    return client.create_model_version(
        title.name, source, run, tags, description=escape(change.reason)
    )


def _files(store: Store, title: Title, change: Change, record: RunRecord, scratch: Path) -> Path:
    """An adapter alone is small, and loads anywhere if its base is on the hub."""
    if hub_name(Path(record.source["folder"])):
        with suppress(InputError):  # no one adapter gives this model
            write_export(store, change, scratch, title.name, adapter=True, check_rows=0)
            return scratch
    if whole := exported(title, change):
        return whole
    write_export(store, change, scratch, title.name, check_rows=0)
    return scratch


def _mlflow_run(store: Store, record: RunRecord) -> str:
    if record.mlflow_uri != redact(tracking_uri()):
        Tracker(
            record, Runs(store).usage_journal(record.run).path, nullcontext(), lambda: None
        ).send()
    return str(record.mlflow_run)

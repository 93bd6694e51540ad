"""Where the two UIs are, and links into them."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlencode

from pydantic import BaseModel, Field

from vlmcore.config.store import home
from vlmcore.errors import redact
from vlmcore.store.leases import Lease
from vlmcore.store.runs import RunRecord
from vlmflow.tasks.services.access import write_private

SIGN_IN = "/sign-in"
TOKEN_VARIABLE = "VLMFLOW_SIGN_IN_TOKEN"
PREFECT_PORT, MLFLOW_PORT = 4200, 5000
_FOR_TRAINING = "workflowType=machine_learning"  # or MLflow shows its menus for traces


class Served(BaseModel):
    """The addresses of the embedded servers when `vlmflow serve` last ran."""

    prefect_api: str | None = None
    prefect_ui: str = f"http://127.0.0.1:{PREFECT_PORT}/v2"
    mlflow_ui: str = f"http://127.0.0.1:{MLFLOW_PORT}"
    prefect_password: str = Field("", repr=False)

    @classmethod
    def read(cls) -> "Served":
        with suppress(FileNotFoundError):
            return cls.model_validate_json(_served_file().read_bytes())
        return cls()

    def write(self) -> None:
        write_private(_served_file(), self.model_dump_json(indent=1))


def serving_lease() -> Lease:
    """Held by `vlmflow serve`."""
    return Lease(home() / "serve.lock")


def mlflow_starting_lease() -> Lease:
    """Two processes that create MLflow's database at once crash one of them."""
    return Lease(home() / "mlflow-start.lock")


def prefect_ui() -> str:
    from prefect.settings import get_current_settings

    return redact(get_current_settings().ui_url or "").rstrip("/")


def flow_run_link(flow_run: str) -> str:
    return f"{prefect_ui()}/runs/flow-run/{flow_run}"


def artifact_link(artifact: object) -> str:
    return f"{prefect_ui()}/artifacts/artifact/{artifact}"


def deployment_link(deployment: object) -> str:
    return f"{prefect_ui()}/deployments/deployment/{deployment}"


def form_link(deployment: object, **parameters: object) -> str:
    """A deployment's run form, filled in."""
    query = urlencode({"parameters": json.dumps(parameters, separators=(",", ":"))})
    return f"{deployment_link(deployment)}/run?{query}"


def mlflow_ui(uri: str) -> str | None:
    """The address of the UI for a tracking URI, if one is known."""
    if own := os.environ.get("VLMFLOW_MLFLOW_URL"):
        return own.rstrip("/")
    if uri == embedded_tracking_uri():
        return Served.read().mlflow_ui
    return redact(uri).rstrip("/") if uri.startswith(("http://", "https://")) else None


def mlflow_link(record: RunRecord) -> str | None:
    if record.mlflow_experiment and (address := mlflow_ui(record.mlflow_uri or "")):
        page = f"experiments/{record.mlflow_experiment}/runs/{record.mlflow_run}"
        return f"{address}/#/{page}?{_FOR_TRAINING}"
    return None


def mlflow_comparison_link(records: list[RunRecord], metrics: Sequence[str] = ()) -> str | None:
    """With `metrics`, to their overlaid curves. Without, to the table of all settings."""
    tracked = [record for record in records if record.mlflow_experiment]
    if not tracked or not (address := mlflow_ui(tracked[0].mlflow_uri or "")):
        return None
    lists: dict[str, object] = {  # MLflow's page of curves needs `runs` first
        "runs": [record.mlflow_run for record in tracked],
        "experiments": sorted({str(record.mlflow_experiment) for record in tracked}),
    }
    if metrics:
        lists |= {"metric": metrics[0], "plot_metric_keys": list(metrics)}
    query = urlencode({name: json.dumps(x, separators=(",", ":")) for name, x in lists.items()})
    page = f"metric?{query}&x_axis=step" if metrics else f"compare-runs?{query}"
    return f"{address}/#/{page}&{_FOR_TRAINING}"


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or embedded_tracking_uri()


def embedded_tracking_uri() -> str:
    return f"sqlite:///{home() / 'mlflow.db'}"


def embedded_artifacts_uri() -> str:
    return (home() / "mlflow-artifacts").as_uri()


def _served_file() -> Path:
    return home() / "served.json"

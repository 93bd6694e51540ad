"""The deployments: a form for each recipe, the tools, and one for each of the user's configs."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vlmcore.config.loading import load_config
from vlmcore.config.operation import CronSchedule
from vlmcore.config.registry import RECIPES
from vlmcore.errors import InputError
from vlmflow.deployments import forms
from vlmflow.tasks.runs.allowed import named_by

POOL = "vlmflow"
# Relative paths in a form start at the worker's folder, and -P keeps that off the import path.
JOB = {"command": "python -P -m vlmflow.deployments.engine", "working_dir": "."}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Deployment:
    """What is registered with Prefect under one name."""

    flow: str
    name: str
    entrypoint: str
    description: str
    form: forms.Schema
    parameters: dict[str, Any] = field(default_factory=dict)
    schedule: CronSchedule | None = None
    allows: tuple[str, ...] = ()  # the files of Python and the servers that its config names


def deployments(config_files: Sequence[Path]) -> list[Deployment]:
    found = []
    for recipe in RECIPES:
        try:
            found.append(_for_recipe(recipe))
        except InputError as error:  # another package's fault must not stop the others' forms
            log.warning("%s. It gets no form.", error)
    found += _tools()
    owners = {(deployment.flow, deployment.name): "vlmflow's own" for deployment in found}
    for path in dict.fromkeys(path.absolute() for path in config_files):
        found.append(new := _for_config(path))
        if (owner := owners.setdefault((new.flow, new.name), str(path))) != str(path):
            raise InputError(
                f"{path}: the deployment {new.flow}/{new.name} is {owner}. Give it another `name`."
            )
    return found


def entrypoint_of(recipe: str) -> str:
    return f"vlmflow.flows.recipes.{recipe}"


def _for_recipe(recipe: str) -> Deployment:
    config = RECIPES[recipe].config_class
    rows = "train" if "train" in config.model_fields else "eval"
    about = (
        f"{config.__doc__} Choose **Run**, then **Custom run**, and fill in `model.path` and "
        f"`data.{rows}`."
    )
    return Deployment(
        recipe, f"new-{recipe}", entrypoint_of(recipe), about, forms.of_recipe(recipe)
    )


def _for_config(path: Path) -> Deployment:
    config = load_config(path)
    name = config.name or "".join(c if c.isalnum() or c in "._" else "-" for c in path.stem)
    return Deployment(
        flow=config.recipe,
        name=name,
        entrypoint=entrypoint_of(config.recipe),
        description="A config's settings, as they were when it was last served or deployed.",
        form=forms.of_recipe(config.recipe),
        parameters=forms.as_parameters(config),
        schedule=config.schedule,
        allows=tuple(named_by(config).values()),
    )


def _tools() -> list[Deployment]:
    return [
        Deployment(
            "config-file",
            "run-a-file",
            "vlmflow.flows.config_file.config_file",
            "Runs a YAML config that is on the worker's machine. It is read afresh for each run.",
            forms.of(forms.ConfigFileForm),
        ),
        Deployment(
            "sweep",
            "sweep",
            "vlmflow.flows.sweep.sweep",
            "Runs a YAML config for each combination of some settings' values, and ranks the runs.",
            forms.of(forms.SweepForm),
        ),
        Deployment(
            "retry",
            "retry",
            "vlmflow.flows.retry.retry",
            "Finishes a failed run, or runs one of its tasks alone. That run's page links here.",
            forms.of(forms.RetryForm),
        ),
        Deployment(
            "promote",
            "promote",
            "vlmflow.flows.promotion.promote",
            "Makes a run's model the champion of its name, if it passes the gate or by force.",
            forms.of(forms.PromoteForm),
        ),
        Deployment(
            "rollback",
            "rollback",
            "vlmflow.flows.promotion.rollback",
            "Goes back to the champion before, in the store, the export's folder and MLflow.",
            forms.of(forms.RollbackForm),
        ),
    ]

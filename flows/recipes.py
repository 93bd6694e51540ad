"""A flow for each recipe in the registry. Its entrypoint is `vlmflow.flows.recipes.NAME`."""

from functools import cache
from inspect import Parameter, Signature
from typing import Any

from prefect import Flow, State, flow, get_client
from prefect.runtime import deployment

from vlmcore.config.loading import build_config
from vlmcore.config.registry import RECIPES
from vlmflow.flows.launch import is_scheduled, launch, resolved_inputs
from vlmflow.tasks.runs.inputs import RunInputs


@cache
def recipe_flow(recipe: str) -> Flow[..., str | State]:
    """A flow whose parameters are the config's top-level keys, and `until`."""

    def start(until: str | None = None, **settings: Any) -> str | State:
        given = {key: value for key, value in settings.items() if value is not None}
        if is_scheduled():
            given = _laid_over(_deployed_settings(), given)
        return launch(build_config(given | {"recipe": recipe}), until or None)

    names = (*RECIPES[recipe].config_class.model_fields, "until")
    parameters = [Parameter(name, Parameter.KEYWORD_ONLY, default=None) for name in names]
    start.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    # The config's own checks give clearer messages than Prefect's would.
    return flow(name=recipe, persist_result=False, validate_parameters=False)(start)


def start_resolved(inputs: RunInputs) -> Any:
    """Run a recipe's flow from here, on what this process has opened."""
    config, token = inputs.recipe.config, resolved_inputs.set(inputs)
    try:
        return recipe_flow(config.recipe)(**config.model_dump(mode="json"), until=inputs.until)
    finally:
        resolved_inputs.reset(token)


def __getattr__(name: str) -> Flow[..., str | State]:
    if name not in RECIPES:
        raise AttributeError(f"there is no recipe {name!r}")
    return recipe_flow(name)


def _deployed_settings() -> dict[str, Any]:
    with get_client(sync_client=True) as client:
        parameters = client.read_deployment(deployment.id).parameters
    return {key: value for key, value in parameters.items() if key != "until"}


def _laid_over(base: Any, changes: Any) -> Any:
    """The UI saves a schedule with every section half filled in, and Prefect would let each
    replace the deployment's whole section."""
    if isinstance(base, dict) and isinstance(changes, dict):
        return base | {key: _laid_over(base.get(key), value) for key, value in changes.items()}
    return base if changes is None else changes

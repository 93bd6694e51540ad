"""What every flow that starts a run does around its recipe's graph."""

from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any

from prefect import Flow, State, flow
from prefect.context import FlowRunContext
from prefect.states import Completed

from tasks.notify import notifying
from tasks.repeats import settings_lease, unchanged_since
from tasks.run import Run
from vlmcore.config.loading import CONFIGS, build_config
from vlmcore.config.run import Config

Graph = Callable[[Run], None]


def recipe_flow(recipe: str, graph: Graph) -> Flow[..., str | State]:
    """A flow whose parameters are the config's top-level keys, and `until`."""

    def start(until: str | None = None, **settings: Any) -> str | State:
        given = {key: value for key, value in settings.items() if value is not None}
        return launch(graph, build_config(given | {"recipe": recipe}), until or None)

    names = (*CONFIGS[recipe].model_fields, "until")
    parameters = [Parameter(name, Parameter.KEYWORD_ONLY, default=None) for name in names]
    start.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    # The config's own checks give clearer messages than Prefect's would.
    return flow(start, name=recipe, persist_result=False, validate_parameters=False)


def launch(graph: Graph, config: Config, until: str | None) -> str | State:
    """Returns the run's name, or the state of a scheduled run that had nothing to do."""
    context = FlowRunContext.get()
    is_scheduled = bool(context and context.flow_run and context.flow_run.auto_scheduled)
    with notifying(config.notify), settings_lease(config, alone=is_scheduled) as lease:
        if not lease.try_acquire() and is_scheduled:
            return Completed(name="Skipped", message="A run of these settings is still going.")
        if is_scheduled and (latest := unchanged_since(config)):
            return Completed(name="Unchanged", message=f"Nothing is new since {latest.run}.")
        with Run.start(config, until) as run:
            graph(run)
    return run.record.run

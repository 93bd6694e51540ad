"""`vlmflow generate`, and finding the model that a command names."""

import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vlmcore.config.loading import build_config
from vlmcore.store.root import Store
from vlmcore.store.runs import RunRecord
from vlmflow.cli import display
from vlmflow.cli.options import Model, Overrides, StoreFolder, open_store
from vlmflow.cli.output import Json, Output
from vlmflow.cli.reports import Report
from vlmflow.tasks.services.progress import console

if TYPE_CHECKING:
    from vlmcore.models.source import Source


def generate(
    model: Model,
    prompt: Annotated[str, typer.Argument(help="The user's turn.")],
    overrides: Overrides = None,
    image: Annotated[
        list[Path] | None, typer.Option(help="An image to ask about. Repeat it for more.")
    ] = None,
    video: Annotated[
        list[Path] | None, typer.Option(help="A video to ask about. Repeat it for more.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    temperature: Annotated[float, typer.Option(min=0, max=100, help="0 is greedy.")] = 0,
    seed: Annotated[
        int | None, typer.Option(min=0, max=2**32, help="For the same sample again.")
    ] = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, help="By default the answer runs to its end, up to 4,096.")
    ] = None,
    block: Annotated[int, typer.Option(min=1, help="Masked models: tokens in a block.")] = 32,
    steps: Annotated[
        int | None, typer.Option(min=1, help="Masked models: passes. By default one a token.")
    ] = None,
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """Try a model on one prompt."""
    with Output(as_json, display.show_text) as output:
        output.report = _generate(
            *(open_store(store), model, overrides or ()),
            temperature=temperature,
            seed=seed,
            prompt=prompt,
            system=system,
            images=image or (),
            videos=video or (),
            max_new_tokens=max_new_tokens,
            block=block,
            steps=steps,
        )


def _generate(
    store: Store,
    model: str,
    overrides: Sequence[str],
    temperature: float,
    seed: int | None,
    **request: Any,
) -> Report:
    from vlmcore.models.decoding.sampling import Sampling
    from vlmcore.steps.finding import recorded_settings, settings_to_generate
    from vlmcore.steps.opening import build_recipe
    from vlmcore.steps.recipe import Request

    with store:
        source, record = find_named_model(store, model, overrides)
        if record:
            recorded = recorded_settings(source, record)
            settings = {
                name: own | recorded[name] if name in recorded else own
                for name, own in record.config.items()
            }
        else:
            settings = _bare_settings(model) | settings_to_generate(source, None)
        # The device at hand decides the precision, not the one that trained the model.
        config = build_config(settings, ["model.dtype=auto", *overrides])
        config.compute.slurm = config.compute.nodes = config.compute.devices = None
        sampling = Sampling(temperature, secrets.randbits(32) if seed is None else seed)
        asked = Request(**request, sampling=sampling)
        found = build_recipe(config, store, source).answer(asked)
    if found["cut"]:
        console.print("The answer is cut short. --max-new-tokens sets its limit.", style="yellow")
    return {"text": found["answer"], "cut": found["cut"]}


def find_named_model(
    store: Store, name: str, overrides: Sequence[str]
) -> tuple["Source", RunRecord | None]:
    """The model that a run, `NAME@latest`, a pin, a folder or a hub name means, and its run."""
    from vlmcore.models.source import resolve_model, stored_model
    from vlmcore.steps.finding import run_behind

    record = run_behind(store, name)
    folder = record and str(stored_model(record, name))
    settings = record.config if record else _bare_settings(name)
    # The model has its template, whose file may be gone.
    settings = settings | {"model": settings["model"] | {"chat_template": None}}
    named = build_config(settings).model.path
    model = build_config(settings, [o for o in overrides if o.startswith("model.")]).model
    base = Path(model.path) if model.path != named else None
    own = {"path": folder, "revision": None} if record else {"path": named}
    return resolve_model(model.model_copy(update=own), store, base), record


def _bare_settings(model: str) -> dict[str, Any]:
    return {"recipe": "sft", "model": {"path": model}, "data": {"train": "unused"}}

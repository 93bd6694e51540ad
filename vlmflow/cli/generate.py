"""`vlmflow generate`, and finding the model that a command names."""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vlmcore.config.fields import is_address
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
    from vlmcore.steps.recipe import Request


def generate(
    model: Model,
    prompt: Annotated[
        str, typer.Argument(help="The user's turn. By default, the model's only one.")
    ] = "",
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
    schema: Annotated[
        Path | None, typer.Option(help="A JSON Schema, under which the answer is then valid.")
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
            schema=schema,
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
    schema: Path | None,
    **request: Any,
) -> Report:
    from vlmcore.models.decoding.constraints import read_schema
    from vlmcore.models.decoding.sampling import Sampling
    from vlmcore.steps.recipe import Request

    sampling = Sampling(temperature, secrets.randbits(32) if seed is None else seed)
    asked = Request(
        **request, sampling=sampling, json_schema=read_schema(schema) if schema else None
    )
    with store:
        found = (_of_a_server if is_address(model) else _of_a_model)(store, model, overrides, asked)
    if found["cut"]:
        console.print("The answer is cut short. --max-new-tokens sets its limit.", style="yellow")
    return {"text": found["answer"], "cut": found["cut"]}


def _of_a_model(store: Store, model: str, overrides: Sequence[str], asked: "Request") -> Report:
    from vlmcore.steps.finding import recorded_settings, remembered_prompt, settings_to_generate
    from vlmcore.steps.opening import build_recipe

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
    config = build_config(settings | {"retain": None}, ["model.dtype=auto", *overrides])
    config.compute.slurm = config.compute.nodes = config.compute.devices = None
    asked = replace(asked, prompt=asked.prompt or remembered_prompt(source, record) or "")
    return build_recipe(config, store, source).answer(asked)


def _of_a_server(_store: Store, model: str, overrides: Sequence[str], asked: "Request") -> Report:
    from vlmcore.steps.served import ServerAnswerer
    from vlmcore.steps.server import ServerAnswers, require_client

    require_client(model)
    settings = {"recipe": "evaluate", "model": {"path": model}, "data": {"eval": "unused"}}
    config: Any = build_config(settings, overrides, origin="generate")
    own = config.servers["model.path"], "evaluate.server", asked.max_new_tokens, *asked.sampling[:2]
    answers = ServerAnswers(*own, None, False, asked.json_schema)
    answerer = ServerAnswerer(
        config.decoding, answers, config.data, system_prompt=config.model.system_prompt
    )
    return answerer.compute(None, [asked.asked_of(answerer)], 0)[0]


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

"""`vlmflow export`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import typer

from vlmcore.errors import InputError
from vlmcore.store.moving import hub_name
from vlmcore.store.root import Store
from vlmflow.cli import display
from vlmflow.cli.generate import find_named_model
from vlmflow.cli.options import Model, Overrides, StoreFolder, open_store
from vlmflow.cli.output import Json, Output
from vlmflow.cli.reports import Report


def export(
    model: Model,
    folder: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    overrides: Overrides = None,
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16"], typer.Option(help="auto keeps the scored weights.")
    ] = "auto",
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Write the LoRA adapter alone, for PEFT.")
    ] = False,
    push: Annotated[
        str | None, typer.Option(metavar="OWNER/NAME", help="Also push it to the hub, privately.")
    ] = None,
    public: Annotated[bool, typer.Option("--public", help="Push it for all to see.")] = False,
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """Write a model, and its card, as a folder that needs nothing of vlmflow."""
    with Output(as_json, display.show_export) as output:
        output.report = _export(
            open_store(store), model, folder, overrides or (), dtype, adapter, push, public
        )


def _export(
    store: Store,
    model: str,
    folder: Path,
    overrides: Sequence[str],
    dtype: str,
    adapter: bool,
    repository: str | None,
    public: bool,
) -> Report:
    from vlmcore.models.export.folder import require_free
    from vlmflow.cli.hub import open_repository, push
    from vlmflow.tasks.reporting.card import export_with_card

    if public and not repository:
        raise InputError("--public needs --push")
    if adapter and dtype != "auto":
        raise InputError("--dtype is for a merged model. An adapter is written in float32.")
    with store:
        source, record = find_named_model(store, model, overrides)
        require_free(source, folder := folder.absolute())
        if adapter and repository and not hub_name(source.folder):
            raise InputError("--push: this adapter's base is not on the hub. Leave --adapter out.")
        repository = repository and open_repository(repository, public)
        scored, _ = find_named_model(
            store, model, [x for x in overrides if x.startswith("model.path")]
        )
        export_with_card(source, record, folder, repository or folder.name, adapter, dtype, scored)
    return {"model": str(folder), "url": push(folder, repository) if repository else None}

"""`vlmflow export`."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer.core import TyperCommand

from vlmcore.config.promotion import CHECKED_ROWS, GgufType
from vlmcore.errors import InputError
from vlmcore.store.files import size_of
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
    gguf: Annotated[
        GgufType | None,
        typer.Option(
            case_sensitive=False, help="Write files for llama.cpp and Ollama, by default in f16."
        ),
    ] = None,
    check_rows: Annotated[
        int, typer.Option(min=0, help="The most held-out rows for the export to answer.")
    ] = CHECKED_ROWS,
    push: Annotated[
        str | None, typer.Option(metavar="OWNER/NAME", help="Also push it to the hub, privately.")
    ] = None,
    public: Annotated[bool, typer.Option("--public", help="Push it for all to see.")] = False,
    store: StoreFolder = None,
    as_json: Json = False,
) -> None:
    """Write a model, and its card, as a folder that needs nothing of vlmflow."""
    with Output(as_json, display.show_export) as output:
        if public and not push:
            raise InputError("--public needs --push")
        if adapter and (gguf or dtype != "auto"):
            raise InputError("--dtype and --gguf are for a merged model. An adapter is in float32.")
        if gguf and dtype != "auto":
            raise InputError("--gguf takes the type itself, as in --gguf bf16")
        options: dict[str, Any] = {
            "adapter": adapter,
            "dtype": dtype,
            "gguf": gguf,
            "check_rows": check_rows,
        }
        with open_store(store) as opened:
            own = opened, model, folder.absolute(), overrides or (), push, public
            output.report = _export(*own, **options)


class ExportCommand(TyperCommand):
    """`--gguf` may stand alone."""

    def parse_args(self, context: Any, args: list[str]) -> list[str]:
        for place in reversed([n for n, word in enumerate(args) if word == "--gguf"]):
            if not re.fullmatch(r"(?i)b?f\d+|i?q\d\w*", "".join(args[place + 1 : place + 2])):
                args[place] = "--gguf=f16"
        return super().parse_args(context, args)


def _export(
    store: Store,
    model: str,
    folder: Path,
    overrides: Sequence[str],
    repository: str | None,
    public: bool,
    **options: Any,
) -> Report:
    from vlmcore.models.export.folder import require_free
    from vlmflow.cli.hub import open_repository, push
    from vlmflow.tasks.reporting.exporting import Export

    source, record = find_named_model(store, model, overrides)
    require_free(source, folder)
    if options["adapter"] and repository and not hub_name(source.folder):
        raise InputError("--push: this adapter's base is not on the hub. Leave --adapter out.")
    repository = repository and open_repository(repository, public)
    scored, _ = find_named_model(store, model, [x for x in overrides if x.startswith("model.path")])
    export = Export(store, source, record, repository or folder.name, scored=scored, **options)
    found = {"model": str(folder), **export.write(folder), "bytes": size_of(folder)}
    return found | {"url": push(folder, repository) if repository else None}

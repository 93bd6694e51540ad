"""Arguments and options that several commands take."""

import os
from pathlib import Path
from typing import Annotated

import typer

from vlmcore.config.store import default_store
from vlmcore.errors import InputError
from vlmcore.store.root import Store

ConfigFile = Annotated[Path, typer.Argument(help="A YAML config.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings to change, such as train.epochs=2."),
]
Model = Annotated[
    str,
    typer.Argument(
        help="A run, NAME@champion, NAME@latest, a pin, a folder, a hub name or URL#NAME."
    ),
]
StoreFolder = Annotated[
    Path | None, typer.Option("--store", help="The store, if the config set store.path.")
]


def open_store(folder: Path | None) -> Store:
    if folder and not folder.is_dir():
        raise InputError(f"--store: {folder} is not a folder")
    return Store(Path(os.path.normpath(folder.absolute())) if folder else default_store())

"""Where a run keeps what it makes."""

import os
from pathlib import Path

from pydantic import Field, PositiveInt

from vlmcore.config.fields import BucketAddress, LocalPath, Section


def home() -> Path:
    """Where the store and the embedded databases live when nothing else is configured."""
    return Path(os.environ.get("VLMFLOW_HOME") or "~/.vlmflow").expanduser().absolute()


def default_store() -> Path:
    return home() / "store"


def store_folder(typed: str | None) -> Path:
    """As a form's field gives it."""
    return Path(typed.strip()).expanduser().absolute() if typed else default_store()


class StoreSettings(Section):
    """Where tables, models and records are kept."""

    path: LocalPath | None = None
    """The store's folder. By default, `store` under `VLMFLOW_HOME`."""
    # Left out of a record when unset, so that runs from before this key keep their identity.
    mirror: BucketAddress | None = Field(None, exclude_if=lambda address: address is None)
    """Where shards, checkpoints, models and champions are copied, as in `s3://bucket/folder`."""
    keep: PositiveInt | None = Field(None, exclude_if=lambda count: count is None)
    """After each run, only so many runs of its name stay, besides pins and the last champions."""

    @property
    def folder(self) -> Path:
        return Path(self.path) if self.path else default_store()

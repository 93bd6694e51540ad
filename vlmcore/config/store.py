"""Where a run keeps what it makes."""

import os
from pathlib import Path

from pydantic import Field

from vlmcore.config.fields import BucketAddress, LocalPath, Section


def home() -> Path:
    """Where the store and the embedded databases live when nothing else is configured."""
    return Path(os.environ.get("VLMFLOW_HOME") or "~/.vlmflow").expanduser().absolute()


def default_store() -> Path:
    return home() / "store"


class StoreSettings(Section):
    """Where tables, models and records are kept."""

    path: LocalPath | None = None
    """The store's folder. By default, `store` under `VLMFLOW_HOME`."""
    # Left out of a record when unset, so that runs from before this key keep their identity.
    mirror: BucketAddress | None = Field(None, exclude_if=lambda address: address is None)
    """A folder in a bucket (`s3://bucket/folder`) that gets every shard, checkpoint and model."""

    @property
    def folder(self) -> Path:
        return Path(self.path) if self.path else default_store()

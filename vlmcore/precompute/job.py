"""One table and its rows: which it lacks, and how they are cut into shards."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from vlmcore.config.compute import Precompute
from vlmcore.data.examples import Examples
from vlmcore.models.base import Model
from vlmcore.models.features import Features
from vlmcore.models.source import Source
from vlmcore.models.spreading import place
from vlmcore.precompute.computation import Computation
from vlmcore.store.root import Store
from vlmcore.store.tables import Table


@dataclass(frozen=True)
class TableJob:
    computation: Computation
    source: Source | None  # a computation that reads the rows alone has none
    dtype: str
    examples: Examples
    table: Table
    merge: bool
    features: Features | None = None
    compile: bool = False

    @classmethod
    def of(
        cls,
        store: Store,
        computation: Computation,
        source: Source | None,
        dtype: str,
        examples: Examples,
        merge: bool = True,
    ) -> "TableJob":
        """`merge=False` runs a model's last adapter as it was trained, not merged and rounded."""
        description = {"name": computation.name, "version": computation.version}
        if source:
            merge = merge or not source.overlays
            description |= {"model.dtype": dtype, "model.merged": merge, **source.fingerprints}
        table = Table(store.entry("tables", description | computation.settings), computation.depth)
        return cls(computation, source, dtype, examples, table, merge)

    def missing(self) -> list[str]:
        return [key for key in self.examples.index_by_key if key not in self.table]

    def sizes(self, keys: Collection[str]) -> list[int]:
        everything, index = (
            list(self.computation.value_bytes(self.examples)),
            self.examples.index_by_key,
        )
        return [int(everything[index[key]]) for key in keys]

    def cut(self, keys: Sequence[str], settings: Precompute) -> list[list[str]]:
        shards: list[list[str]] = []
        filled = 0
        for key, size in zip(keys, self.sizes(keys), strict=True):
            if (
                not shards
                or len(shards[-1]) == settings.shard_rows
                or filled >= settings.shard_bytes
            ):
                shards.append([])
                filled = 0
            shards[-1].append(key)
            filled += size
        return shards

    @property
    def weight_bytes(self) -> int:
        return self.computation.weight_bytes(self.source, self.dtype) if self.source else 0

    def load(self, *devices: torch.device) -> nn.Module:
        if self.source is None:
            return nn.Identity()
        model = self.computation.load(self.source, self.dtype, self.merge)
        place(model, devices)
        if isinstance(model, Model):
            model.feature_writer = self.features.writer() if self.features else None
            if self.compile:
                model.compile_blocks()
        return model

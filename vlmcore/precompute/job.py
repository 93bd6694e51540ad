"""One table and its rows: which it lacks, and how they are cut into shards."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np
import torch
from torch import nn

from vlmcore.config.compute import PrecomputeSettings
from vlmcore.data.examples import Examples
from vlmcore.data.splitting import image_groups
from vlmcore.models.base import Model
from vlmcore.models.features import Features
from vlmcore.models.source import Source
from vlmcore.models.spreading import place
from vlmcore.precompute.computation import Computation
from vlmcore.store.key_index import ABSENT
from vlmcore.store.root import Store
from vlmcore.store.tables import Table

_FEWEST_SHARD_ROWS = 256
_MOST_SHARDS = 1000  # each is a folder, and a task on the run's page


@dataclass(frozen=True)
class TableJob:
    """A computation, the model that does it, its rows and its table."""

    computation: Computation
    source: Source | None  # a computation that reads the rows alone has none
    dtype: str
    examples: Examples
    table: Table
    merge: bool
    features: Features | None = None
    compile: bool = False
    cuda_graphs: bool = False

    @classmethod
    def of(
        cls,
        store: Store,
        computation: Computation,
        source: Source | None,
        dtype: str,
        examples: Examples,
        merge: bool = True,
        code: Mapping[str, str] | None = None,
    ) -> "TableJob":
        """`merge=False` runs a model's last adapter as it was trained, not merged and rounded."""
        description = {"name": computation.name, "version": computation.version, **(code or {})}
        if source:
            merge = merge or not source.overlays
            description |= {"model.dtype": dtype, "model.merged": merge, **source.fingerprints}
        table = Table(store.entry("tables", description | computation.settings), computation.depth)
        return cls(computation, source, dtype, examples, table, merge)

    @cached_property
    def row_count(self) -> int:
        """Rows with one key count once."""
        return len(self.examples.keys.distinct())

    def missing(self) -> list[str]:
        """An image's rows follow each other, so that they share a shard and a pack."""
        rows = self.examples.select(self.examples.keys.distinct(but_not_in=self.table.keys))
        return rows.select(np.argsort(image_groups(rows), kind="stable")).column("key").tolist()

    def missing_among(self, keys: Sequence[str]) -> Examples:
        lacks = self.table.keys.first_rows(keys) == ABSENT
        return self.examples.with_keys(list(compress(keys, lacks)))

    def sizes(self, keys: Sequence[str]) -> list[int]:
        if not keys:
            return []
        everything = np.fromiter(self.computation.value_bytes(self.examples), np.int64)
        return everything[self.examples.keys.first_rows(keys)].tolist()

    def cut(self, keys: Sequence[str], settings: PrecomputeSettings) -> list[list[str]]:
        shards: list[list[str]] = []
        filled, rows = 0, settings.shard_rows
        if rows == "auto":
            rows = max(_FEWEST_SHARD_ROWS, math.ceil(len(self.examples) / _MOST_SHARDS))
        for key, size in zip(keys, self.sizes(keys), strict=True):
            if not shards or len(shards[-1]) == rows or filled >= settings.shard_bytes:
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
            model.cuda_graphs = self.cuda_graphs and len(devices) == 1 and devices[0].type != "cpu"
            if self.compile:
                model.compile_blocks()
        return model

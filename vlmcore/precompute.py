"""Filling a table: which rows it lacks, how they are cut into shards, and computing one."""

import gc
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
from torch import nn

from vlmcore.config.compute import Precompute
from vlmcore.data.examples import Example, Examples, origin
from vlmcore.data.packing import pack
from vlmcore.errors import DamagedError, RunError, describe, disk_remedy
from vlmcore.models.base import Model
from vlmcore.models.families import family_of
from vlmcore.models.features import Features
from vlmcore.models.source import Source
from vlmcore.store.root import Store
from vlmcore.store.tables import Table, Value, require_finite

_PACKS_A_CALL = 8  # enough rows to pack well, and few enough to report progress

log = logging.getLogger(__name__)


class Kernel(ABC):
    """What a frozen model computes for each row."""

    name: str
    version: int  # raised whenever the same inputs would give other values
    schema: pa.Schema
    depth: int = 1

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that affect its values, beyond those that are in a row's key."""
        return {}

    def tokens(self, example: Example) -> int:
        """The tokens that pass through the model for this row."""
        return example["tokens"] * self.depth

    def value_bytes(self, examples: Examples) -> Iterable[int]:
        return [64 + 24 * self.depth] * len(examples)

    def load(self, source: Source, dtype: str, merge: bool) -> nn.Module:
        return family_of(source).load(source, dtype, merge)

    @abstractmethod
    def compute(self, model: Any, examples: Sequence[Example], pack_tokens: int) -> list[Value]: ...


class PackKernel(Kernel):
    """A kernel that takes its rows a pack at a time."""

    def compute(self, model: Any, examples: Sequence[Example], pack_tokens: int) -> list[Value]:
        values: dict[int, Value] = {}
        for indexes, collated in packs_ahead(
            examples, self.cut(examples, pack_tokens), self.collate
        ):
            found = self.compute_pack(model, [examples[index] for index in indexes], collated)
            values.update(zip(indexes, found, strict=True))
        return [values[index] for index in range(len(examples))]

    def cut(self, examples: Sequence[Example], pack_tokens: int) -> list[list[int]]:
        return pack(list(map(self.tokens, examples)), pack_tokens)

    @abstractmethod
    def collate(self, rows: list[Example]) -> Any:
        """A pack's inputs, on the host."""

    @abstractmethod
    def compute_pack(self, model: Any, rows: list[Example], collated: Any) -> list[Value]: ...


def packs_ahead(
    examples: Sequence[Example], packs: list[list[int]], collate: Callable[[list[Example]], Any]
) -> Iterator[tuple[list[int], Any]]:
    """Each pack's indexes and inputs. A thread decodes the next one's images meanwhile."""
    with ThreadPoolExecutor(1) as thread:
        futures = (thread.submit(collate, [examples[i] for i in indexes]) for indexes in packs)
        following = next(futures, None)
        for indexes in packs:
            assert following
            collated, following = following.result(), next(futures, None)
            yield indexes, collated


@dataclass(frozen=True)
class TableJob:
    kernel: Kernel
    source: Source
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
        kernel: Kernel,
        source: Source,
        dtype: str,
        examples: Examples,
        merge: bool = True,
    ) -> "TableJob":
        """`merge=False` runs a model's last adapter as it was trained, not merged and rounded."""
        merge = merge or not source.overlays
        description = {
            "name": kernel.name,
            "version": kernel.version,
            "model.dtype": dtype,
            "model.merged": merge,
            **source.fingerprints,
            **kernel.settings,
        }
        table = Table(store.entry("tables", description), kernel.depth)
        return cls(kernel, source, dtype, examples, table, merge)

    @classmethod
    def without_model(cls, store: Store, kernel: Kernel, examples: Examples) -> "TableJob":
        """For a kernel that reads the rows alone, so that its table serves every model."""
        description = {"name": kernel.name, "version": kernel.version, **kernel.settings}
        table = Table(store.entry("tables", description), kernel.depth)
        return cls(kernel, Source(folder=Path()), "float32", examples, table, merge=True)

    def missing(self) -> list[str]:
        return [key for key in self.examples.index_by_key if key not in self.table]

    def sizes(self, keys: Collection[str]) -> list[int]:
        everything, index = list(self.kernel.value_bytes(self.examples)), self.examples.index_by_key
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

    def load(self, device: torch.device) -> nn.Module:
        model = self.kernel.load(self.source, self.dtype, self.merge).to(device)
        if isinstance(model, Model):
            model.keeper = self.features.keeper() if self.features else None
            if self.compile:
                model.compile_blocks()
        return model


class ShardComputer:
    """Holds a loaded model from shard to shard, and remembers the pack size that fits."""

    def __init__(self, job: TableJob, model: nn.Module, pack_tokens: int) -> None:
        self.job, self.model, self.pack_tokens = job, model, pack_tokens

    def compute(
        self,
        keys: Sequence[str],
        may_fail: int = 0,
        on_rows: Callable[[int], None] = lambda _: None,
    ) -> dict[str, str]:
        """Write one shard. Returns the rows that failed alone, of which `may_fail` are allowed."""
        values: dict[str, Value] = {}
        failed: dict[str, str] = {}
        started = time.perf_counter()
        for group in self._groups(keys):
            waiting = [group]
            while waiting:
                examples = waiting.pop()
                outcome = self._attempt(examples)
                if not isinstance(outcome, str):
                    values.update(outcome)
                elif len(examples) > 1:
                    half = len(examples) // 2
                    waiting += [examples[half:], examples[:half]]
                else:
                    failed[examples[0]["key"]] = f"{origin(examples[0])}: {outcome}"
                    if len(failed) > may_fail:
                        raise RunError(too_many_failed(failed.values()))
            on_rows(len(group))
        log.info("computed %d rows in %.2f s", len(values), time.perf_counter() - started)
        if values:
            self.job.table.write(values, self.job.kernel.schema)
        if isinstance(self.model, Model) and self.model.keeper:
            self.model.keeper.finish()
        return failed

    def _groups(self, keys: Sequence[str]) -> Iterable[list[Example]]:
        group: list[Example] = []
        tokens = 0
        for key in keys:
            group.append(self.job.examples[self.job.examples.index_by_key[key]])
            tokens += self.job.kernel.tokens(group[-1])
            if tokens >= _PACKS_A_CALL * self.pack_tokens:
                yield group
                group, tokens = [], 0
        if group:
            yield group

    def _attempt(self, examples: list[Example]) -> dict[str, Value] | str:
        """The rows' values, or why they could not be had."""
        while True:
            try:
                with torch.no_grad():
                    values = self.job.kernel.compute(self.model, examples, self.pack_tokens)
                for value in values:
                    require_finite(value)
                return {e["key"]: value for e, value in zip(examples, values, strict=True)}
            except (torch.AcceleratorError, DamagedError):
                raise  # whatever the row
            except Exception as error:
                if disk_remedy(error):
                    raise
                longest = max(example["tokens"] for example in examples)
                if not is_out_of_memory(error) or self.pack_tokens <= longest:
                    log.exception("computing %d rows failed", len(examples))
                    return describe(error)
            self.pack_tokens //= 2
            log.warning("out of memory; packs now hold %d tokens", self.pack_tokens)
            gc.collect()
            torch.cuda.empty_cache()


def too_many_failed(reasons: Collection[str]) -> str:
    shown = "; ".join(list(reasons)[-5:])
    return f"{shown}. To go on without rows that fail, raise precompute.max_failed_rows."


def is_out_of_memory(error: BaseException) -> bool:
    on_cpu = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    return on_cpu or isinstance(error, torch.OutOfMemoryError | MemoryError)

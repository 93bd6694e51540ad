"""Computing a table's shards, past rows that fail alone and packs that do not fit."""

import gc
import logging
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn

from vlmcore.data.examples import Example, origin
from vlmcore.errors import DamagedError, RowError, RunError, describe, disk_remedy
from vlmcore.models.base import Model
from vlmcore.models.causal import CausalModel
from vlmcore.models.masked import MaskedModel
from vlmcore.precompute.computation import RowByRow
from vlmcore.precompute.job import TableJob
from vlmcore.store.tables import Value, require_finite

_PACKS_A_CALL = 8  # enough rows to pack well, and few enough to report progress
_SECONDS_UNHEARD = 10

log = logging.getLogger(__name__)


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
        computation = self.job.computation
        if isinstance(computation, RowByRow):
            outcomes = self._row_by_row(computation, keys, on_rows)
        else:
            outcomes = self._in_groups(keys, on_rows)
        try:
            for example, outcome in outcomes:
                if not isinstance(outcome, str):
                    values[example["key"]] = outcome
                    continue
                failed[example["key"]] = f"{origin(example)}: {outcome}"
                if len(failed) > may_fail:
                    raise RunError(too_many_failed(failed.values()))
        except RunError:
            if isinstance(computation, RowByRow) and (values := values | computation.salvage()):
                self.job.table.write(values, computation.schema)
            raise
        log.info("computed %d rows in %.2f s", len(values), time.perf_counter() - started)
        if values:
            self.job.table.write(values, computation.schema)
        if isinstance(self.model, Model) and self.model.feature_writer:
            self.model.feature_writer.finish()
        return failed

    def _row_by_row(
        self, computation: RowByRow, keys: Sequence[str], on_rows: Callable[[int], None]
    ) -> Iterator[tuple[Example, Value | str]]:
        rows = self.job.missing_among(keys)  # a try that failed has stored what it had
        unreported, reported = len(keys) - len(rows), time.monotonic()
        for example, outcome in zip(rows, computation.each(rows), strict=True):
            yield example, describe(outcome) if isinstance(outcome, RowError) else outcome
            unreported += 1
            if time.monotonic() - reported > 1:
                on_rows(unreported)
                unreported, reported = 0, time.monotonic()
        on_rows(unreported)

    def _in_groups(
        self, keys: Sequence[str], on_rows: Callable[[int], None]
    ) -> Iterator[tuple[Example, Value | str]]:
        """A group that fails is halved, until the rows that fail alone are found."""
        for group in self._groups(keys):
            waiting = [group]
            while waiting:
                examples = waiting.pop()
                with self._showing_life(on_rows):
                    outcome = self._attempt(examples)
                if not isinstance(outcome, str):
                    yield from zip(examples, outcome, strict=True)
                elif len(examples) > 1:
                    half = len(examples) // 2
                    waiting += [examples[half:], examples[:half]]
                else:
                    yield examples[0], outcome
            on_rows(len(group))

    def _showing_life(self, on_rows: Callable[[int], None]) -> AbstractContextManager[object]:
        """A group of long answers may take longer than `compute.stall_minutes`."""
        if not isinstance(self.model, CausalModel | MaskedModel):
            return nullcontext()
        heard = time.monotonic()

        def on_pass(*_: object) -> None:
            nonlocal heard
            if time.monotonic() - heard > _SECONDS_UNHEARD:
                heard = time.monotonic()
                on_rows(0)

        return self.model.network.get_input_embeddings().register_forward_pre_hook(on_pass)

    def _groups(self, keys: Sequence[str]) -> Iterable[list[Example]]:
        group: list[Example] = []
        tokens = 0
        for example in self.job.examples.with_keys(keys):
            group.append(example)
            tokens += self.job.computation.tokens(group[-1])
            if tokens >= _PACKS_A_CALL * self.pack_tokens:
                yield group
                group, tokens = [], 0
        if group:
            yield group

    def _attempt(self, examples: list[Example]) -> list[Value] | str:
        """The rows' values, or why they could not be had."""
        while True:
            try:
                with torch.no_grad():
                    values = self.job.computation.compute(self.model, examples, self.pack_tokens)
                for value in values:
                    require_finite(value)
                return values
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

"""What a table holds for each row, and how a frozen model computes it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa
from torch import nn

from vlmcore.data.examples import Example, Examples
from vlmcore.data.packing import image_of, pack, packs_ahead
from vlmcore.errors import RowError
from vlmcore.models.families.registry import family_of
from vlmcore.models.sizes import weight_bytes
from vlmcore.models.source import Source
from vlmcore.store.tables import Value

_CACHED_PACKS = 4


class Computation(ABC):
    """What a frozen model computes for each row."""

    name: str
    version: int  # raised whenever the same inputs would give other values
    schema: pa.Schema
    depth: int = 1

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that affect its values, beyond those that are in a row's key."""
        return {}

    @property
    def answer_limit(self) -> int | None:
        """If its values hold a causal model's greedy `answer`, the tokens at which it is `cut`."""
        return None

    def tokens(self, example: Example) -> int:
        """The tokens that pass through the model for this row."""
        return example["tokens"] * self.depth

    def value_bytes(self, examples: Examples) -> Iterable[int]:
        return [64 + 24 * self.depth] * len(examples)

    def load(self, source: Source, dtype: str, merge: bool) -> nn.Module:
        """Its weights may be deferred."""
        return family_of(source).load(source, dtype, merge, deferred=True)

    def weight_bytes(self, source: Source, dtype: str) -> int:
        return weight_bytes(source.model_dump_json(), dtype)

    @abstractmethod
    def compute(self, model: Any, examples: Sequence[Example], pack_tokens: int) -> list[Value]: ...


class RowByRow(Computation):
    """One without a model, whose rows may each fail, or cost time or money. None is asked twice."""

    @abstractmethod
    def each(self, examples: Iterable[Example]) -> Iterator[Value | RowError]:
        """In order. An error that it raises is no row's fault."""

    def salvage(self) -> dict[str, Value]:
        """After a failure: the values, by key, that `each` has made and has not given yet."""
        return {}

    def compute(self, model: Any, examples: Sequence[Example], pack_tokens: int) -> list[Value]:
        raise TypeError("its rows are taken from `each`")


class PackComputation(Computation):
    """A computation that takes its rows a pack at a time."""

    def compute(self, model: Any, examples: Sequence[Example], pack_tokens: int) -> list[Value]:
        values: dict[int, Value] = {}
        for indexes, collated in packs_ahead(
            examples, self.cut(examples, pack_tokens), self.collate
        ):
            found = self.compute_pack(model, [examples[index] for index in indexes], collated)
            values.update(zip(indexes, found, strict=True))
        return [values[index] for index in range(len(examples))]

    def cut(self, examples: Sequence[Example], pack_tokens: int) -> list[list[int]]:
        lengths, images = list(map(self.tokens, examples)), list(map(image_of, examples))
        return pack(lengths, pack_tokens, groups=images)

    @abstractmethod
    def collate(self, rows: list[Example]) -> Any:
        """A pack's inputs, on the host."""

    @abstractmethod
    def compute_pack(self, model: Any, rows: list[Example], collated: Any) -> list[Value]: ...


class Generation(PackComputation):
    """One that generates. A token at a time is only fast in large batches."""

    def cut(self, examples: Sequence[Example], pack_tokens: int) -> list[list[int]]:
        """Each row takes a cache as long as the longest."""
        lengths, images = list(map(self.tokens, examples)), list(map(image_of, examples))
        return pack(lengths, _CACHED_PACKS * pack_tokens, padded=True, groups=images)

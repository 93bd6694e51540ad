"""A training's samples and rewards, as a table in its model's entry."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from vlmcore.data.examples import Example, origin
from vlmcore.errors import RowError
from vlmcore.hashing import digest
from vlmcore.steps.reinforce.rollouts import Sample
from vlmcore.store.tables import Table, Value, require_finite

_LOG_PROBS = pa.list_(pa.float32())
_PLACE = [("round", pa.int32()), ("row", pa.string())]
_SAMPLES = pa.schema(
    [
        *_PLACE,
        *(("text", pa.large_string()), ("ids", pa.list_(pa.int32())), ("is_cut", pa.bool_())),
        *(("entropy", pa.float64()), ("sampled", _LOG_PROBS), ("reference", _LOG_PROBS)),
    ]
)
_REWARDS = pa.schema([*_PLACE, ("rewards", pa.list_(pa.list_(pa.float64())))])


@dataclass(frozen=True)
class StoredRound:
    """A rank writes its samples as one shard, and then their rewards as others."""

    table: Table
    number: int
    group: int

    def has_samples(self, row: Example) -> bool:
        return self._sample_keys(row)[0] in self.table

    def samples(self, row: Example) -> list[Sample]:
        values = (self.table[key] for key in self._sample_keys(row))
        samples = [Sample(**{n: x for n, x in own.items() if n in _OF_A_SAMPLE}) for own in values]
        for sample in samples:  # a view would take its shard's whole file to the other ranks
            sample.latents = None if sample.latents is None else sample.latents.clone()
        return samples

    def rewards(self, row: Example, samples: Sequence[Sample]) -> list[list[float]] | None:
        key = self._rewards_key(row, samples)
        return self.table[key]["rewards"] if key in self.table else None

    def add_samples(self, rows: Sequence[Example], groups: Sequence[list[Sample]]) -> None:
        values: dict[str, Value] = {}
        for row, samples in zip(rows, groups, strict=True):
            for key, sample in zip(self._sample_keys(row), samples, strict=True):
                values[key] = self._place(row) | vars(sample)
                try:
                    require_finite(values[key])
                except RowError:
                    what = f"the model's answer in round {self.number}"
                    raise RowError(f"{origin(row)}: {what} is not finite") from None
        self.table.write(values, _SAMPLES)

    def add_rewards(self, found: Sequence[tuple[Example, list[Sample], list[list[float]]]]) -> None:
        values = {
            self._rewards_key(row, samples): self._place(row) | {"rewards": rewards}
            for row, samples, rewards in found
        }
        self.table.write(values, _REWARDS)

    def _place(self, row: Example) -> Value:
        return {"round": self.number, "row": origin(row)}

    def _sample_keys(self, row: Example) -> list[str]:
        return [digest([self.number, row["identity"], n]) for n in range(self.group)]

    def _rewards_key(self, row: Example, samples: Sequence[Sample]) -> str:
        """By the answers too, since damaged samples may be drawn again on another device."""
        return digest([self.number, row["identity"], [sample.text for sample in samples]])


_OF_A_SAMPLE = Sample.__dataclass_fields__

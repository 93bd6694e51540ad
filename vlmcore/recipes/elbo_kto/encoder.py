"""A masked model's row with its label, and any B_ref that it came with."""

from dataclasses import dataclass, replace
from typing import ClassVar

import pyarrow as pa

from vlmcore.data.chat import Rendered
from vlmcore.data.examples import Example
from vlmcore.data.prepare import Place
from vlmcore.data.rows import Row
from vlmcore.data.values import parse_label
from vlmcore.errors import RowError
from vlmcore.hashing import digest
from vlmcore.recipes.elbo_kto import published
from vlmcore.steps.masked.encoder import SEQUENCE_COLUMNS, MaskedEncoder

_READ_BY_KERNEL = ("input_ids", "tokens", "start", "completion_length", "base", "prng")


@dataclass(frozen=True)
class KtoEncoder(MaskedEncoder):
    """It also says whether each row is desirable."""

    schema: ClassVar[pa.Schema] = pa.schema(
        [
            *SEQUENCE_COLUMNS,
            ("desirable", pa.bool_()),
            ("given_b_ref", pa.float64()),
            ("given_sums", pa.list_(pa.int64())),
        ]
    )

    def encode(self, row: Row, place: Place) -> list[Example]:
        """A preference pair gives two rows: one desirable, and one not."""
        if row.rejected is None:
            return [self._labelled(row, parse_label(row.fields.get(row.label_key)), place)]
        other = replace(row, turns=(*row.turns[:-1], row.rejected))
        row.notes.add("a preference pair counts as two rows, one desirable and one not")
        return [self._labelled(row, True, place), self._labelled(other, False, place)]

    def _labelled(self, row: Row, desirable: bool, place: Place) -> Example:
        prompt = self.prompt(row)
        if "b_ref" in row.fields and row.rejected is None:
            sequence = self._as_published(row, prompt, place)
        else:
            sequence = self.sequence(row, prompt, place)
        key = digest([sequence[name] for name in _READ_BY_KERNEL])
        identity = digest([key, desirable, sequence.get("given_b_ref")])
        return sequence | {"key": key, "identity": identity, "desirable": desirable}

    def _as_published(self, row: Row, prompt: Rendered, place: Place) -> Example:
        """The sequence that the row's own B_ref was computed on. It cannot be cut."""
        tokens = self.pad_to or published.PAD_TO
        start = len(self.chat.tokenize(prompt, add_special_tokens=True).ids)
        ids = self.chat.tokenize(prompt + row.turns[-1].text, add_special_tokens=True).ids[:tokens]
        if self.model_limit and tokens > self.model_limit:
            raise RowError(f"its B_ref is for {tokens} tokens, past this model's limit")
        if len(ids) <= start:
            raise RowError("its completion has no tokens")
        return {
            "input_ids": [*ids, self.end_id][:tokens],
            "tokens": tokens,
            "cut": False,
            "start": start,
            "completion_length": len(ids) - start,
            **published.read_estimate(row.fields, self.draws, start, len(ids) - start, place),
        }

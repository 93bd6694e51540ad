"""Each learned answer as a diffusion model reads it: its prompt, its text, and end tokens."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import pyarrow as pa

from vlmcore.config.data import Data
from vlmcore.data.conversation import ConversationFormat
from vlmcore.data.examples import Example
from vlmcore.data.images import IMAGES_TYPE
from vlmcore.data.prepare import Place
from vlmcore.data.rows import Row
from vlmcore.evaluation.judging import JUDGED_COLUMNS, Judging
from vlmcore.hashing import digest
from vlmcore.models.source import Source
from vlmcore.recipes.sft.config import SftConfig
from vlmcore.steps.encoding import require_something_to_imitate
from vlmcore.steps.masked.encoder import SEQUENCE_COLUMNS, MaskedEncoder

# The model is given no answer's length when it generates, so it must learn to write end tokens.
# LLaDA fills to a batch's longest row, which would make a row's loss depend on its batch.
BLOCK = 32


@dataclass(frozen=True)
class DiffusionEncoder:
    """It gives one row for each answer that is learned."""

    takes_images: ClassVar[bool] = False
    takes_videos: ClassVar[bool] = False
    needs_answer: ClassVar[bool] = True
    needs_question: ClassVar[bool] = True
    schema: ClassVar[pa.Schema] = pa.schema(
        [
            *SEQUENCE_COLUMNS,
            *(("target", pa.list_(pa.bool_())), ("images", IMAGES_TYPE)),
            *JUDGED_COLUMNS,
        ]
    )

    masked: MaskedEncoder
    judging: Judging

    @classmethod
    def of(cls, config: SftConfig, source: Source) -> Self:
        masked = MaskedEncoder.of(source, "sft", config.sft.mask_token_id, config.data.max_length)
        return cls(masked, Judging.of(config))

    @property
    def description(self) -> dict[str, Any]:
        return self.masked.description | {"recipe": "diffusion_sft"} | self.judging.description

    def reading(self, data: Data) -> Self:
        return replace(self, masked=self.masked.reading(data))

    def encode(self, row: Row, place: Place) -> list[Example]:
        """Every token sees every other, so an answer's row must end with that answer."""
        require_something_to_imitate(row)
        if len(learned := [n for n, turn in enumerate(row.turns) if turn.is_learned]) > 1:
            row.notes.add("a diffusion model learns each answer of a conversation as its own row")
        return [self._answer(row, number, place) for number in learned]

    def _answer(self, row: Row, number: int, place: Place) -> Example:
        masked, so_far = self.masked, replace(row, turns=row.turns[: number + 1])
        example = masked.sequence(so_far, masked.prompt(so_far), place)
        start, ids = example["start"], example["input_ids"][:-1]
        if not example["cut"]:
            ends = BLOCK - example["completion_length"] % BLOCK
            ids += [self._end_of_turn, *[masked.end_id] * (ends - 1)]
        ids = [*ids[: masked.max_length - 1], masked.end_id]
        key = digest([ids, start, example["base"]])
        return example | {
            "key": key,
            "identity": key,
            "tokens": len(ids),
            "input_ids": ids,
            "completion_length": len(ids) - 1 - start,
            "target": [start <= place < len(ids) - 1 for place in range(len(ids))],
            "images": [],
            "question": row.turns[number - 1].text,
            "answer": row.turns[number].text,
            "references": row.references if number == len(row.turns) - 1 else (),
            **self.judging.columns(row),
        }

    @cached_property
    def _end_of_turn(self) -> int:
        own = ConversationFormat(self.masked.chat).templates_own_end
        return self.masked.end_id if own is None else own

"""A conversation as tokens, with its targets and its images."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from vlmcore.data.examples import Example
from vlmcore.data.images import IMAGES_TYPE, identities
from vlmcore.data.prepare import Place
from vlmcore.data.rows import Row
from vlmcore.errors import RowError
from vlmcore.hashing import digest
from vlmcore.recipes.encoding import VisionEncoder


@dataclass(frozen=True)
class SftEncoder(VisionEncoder):
    needs_answer: ClassVar[bool] = True
    schema: ClassVar[pa.Schema] = pa.schema(
        [
            ("input_ids", pa.list_(pa.int32())),
            ("target", pa.list_(pa.bool_())),
            ("images", IMAGES_TYPE),
            ("prompt_length", pa.int32()),  # of all that precedes the last answer
            ("question", pa.string()),
            ("answer", pa.string()),
        ]
    )

    @property
    def description(self) -> dict[str, Any]:
        return self.described("sft", version=1)

    def encode(self, row: Row, place: Place) -> Example:
        answers = [turn for turn in row.turns if turn.role == "assistant"]
        if not answers or not all(turn.text.strip() for turn in answers):
            raise RowError("its answer is empty" if answers else "it has no assistant turn")
        images = self.reader.read_all(row, place)
        tokens, cut = self.processing.encode(row.turns, images).fitted(self.max_length)
        images = images[: tokens.image.max() + 1]
        last = tokens.turn[tokens.target][-1]
        ids, target = tokens.ids.tolist(), tokens.target.tolist()
        key = digest([ids, target, identities(images)])
        return {
            "key": key,
            "identity": key,
            "tokens": len(ids),
            "cut": cut,
            "input_ids": ids,
            "target": target,
            "images": images,
            "prompt_length": np.flatnonzero(tokens.turn == last)[0],
            "question": row.turns[last - 1].text,
            "answer": row.turns[last].text,
        }

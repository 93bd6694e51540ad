"""A conversation as tokens, with its targets and its images."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from vlmcore.data.examples import Example
from vlmcore.data.images import IMAGES_TYPE, identities
from vlmcore.data.prepare import Place
from vlmcore.data.rows import Row
from vlmcore.evaluation.judging import JUDGED_COLUMNS
from vlmcore.hashing import digest
from vlmcore.steps.encoding import VisionEncoder, require_something_to_imitate


@dataclass(frozen=True)
class SftEncoder(VisionEncoder):
    """Its targets are the tokens of the answers that are learned."""

    reads_videos: ClassVar[bool] = True
    needs_answer: ClassVar[bool] = True
    schema: ClassVar[pa.Schema] = pa.schema(
        [
            ("input_ids", pa.list_(pa.int32())),
            ("target", pa.list_(pa.bool_())),
            ("images", IMAGES_TYPE),
            ("prompt_length", pa.int32()),  # of all that precedes the last answer
            *JUDGED_COLUMNS,
        ]
    )

    @property
    def description(self) -> dict[str, Any]:
        return self.described("sft", version=1)

    def encode(self, row: Row, place: Place) -> list[Example]:
        require_something_to_imitate(row)
        images = self.reader.read_all(row, place)
        turns = self.turns_to_encode(row, images)
        tokens, cut = self.processing.encode(turns, images).fitted(self.max_length)
        images = images[: tokens.image.max() + 1]
        last = tokens.turn[tokens.target][-1]
        ids, target = tokens.ids.tolist(), tokens.target.tolist()
        key = digest([ids, target, identities(images)])
        example = {
            "key": key,
            "identity": key,
            "tokens": len(ids),
            "cut": cut,
            "input_ids": ids,
            "target": target,
            "images": images,
            "prompt_length": np.flatnonzero(tokens.turn == last)[0],
            "question": turns[last - 1].text,
            "answer": turns[last].text,
            "references": row.references if last == len(turns) - 1 else (),
            **self.judging.columns(row),
        }
        if turns[last].calls or self.processing.format.chat.kept_ids:
            # Evaluation compares it with generated tokens, so it is decoded as they are.
            example["answer"] = self.processing.decode(tokens.ids[tokens.turn == last].tolist())
        return [example]


def as_prompts(rows: Sequence[Example]) -> list[Example]:
    """With the `prompt_ids` of each row's last answer."""
    return [row | {"prompt_ids": row["input_ids"][: row["prompt_length"]]} for row in rows]

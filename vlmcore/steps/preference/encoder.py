"""A row as a prompt with its chosen and rejected answers, or as a prompt for a reward."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from vlmcore.data.conversation import Conversation
from vlmcore.data.examples import Example
from vlmcore.data.images import IMAGES_TYPE, StoredImage, identities
from vlmcore.data.layouts.unread import refuse_undesirable
from vlmcore.data.prepare import Place
from vlmcore.data.rows import Row, Turn, media_of
from vlmcore.errors import RowError
from vlmcore.evaluation.judging import JUDGED_COLUMNS
from vlmcore.hashing import digest
from vlmcore.steps.answerer import before_the_answer
from vlmcore.steps.encoding import IDS, TEXTS, VisionEncoder, room_after
from vlmcore.steps.served import MESSAGES
from vlmcore.steps.server import as_messages

REPLY_COLUMNS = [
    ("prompt_key", pa.string()),  # `key` starts as this, and each step sets its own
    ("prompt_ids", IDS),
    ("prompt_length", pa.int32()),
    ("images", IMAGES_TYPE),
    ("target_ids", IDS),  # a true reply, which is no candidate
    ("answers", TEXTS),  # empty until `sample`, unless the row has its own
    ("answer_ids", pa.list_(IDS)),
]


def reply_columns(
    prompt: list[int], images: list[StoredImage], whole: list[list[int]], fitted: list[list[int]]
) -> Example:
    """Of a prompt whose answers are `whole`, and `fitted` once they are cut."""
    key = digest([prompt, identities(images)])
    return {
        "key": key,
        "identity": digest([key, fitted]),
        "tokens": len(prompt) + sum(map(len, fitted)),
        "cut": fitted != whole,
        "prompt_key": key,
        "prompt_ids": prompt,
        "prompt_length": len(prompt),
        "images": images,
    }


@dataclass(frozen=True)
class ReplyEncoder(VisionEncoder):
    """It keeps a prompt's tokens apart from its answers', so that they can share it."""

    reads_videos: ClassVar[bool] = True

    has_reward: bool
    needs_reference: bool  # for a built-in metric
    for_server: bool = False
    system_prompt: str | None = None  # which a server must be sent

    @property
    def schema(self) -> pa.Schema:
        return pa.schema([*REPLY_COLUMNS, *JUDGED_COLUMNS, *[MESSAGES] * self.for_server])

    @property
    def takes_videos(self) -> bool:
        return super().takes_videos and not self.for_server

    @property
    def needs_answer(self) -> bool:
        return not self.has_reward or self.needs_reference

    @property
    def description(self) -> dict[str, Any]:
        own = self.described("dpo", 1, reward=self.has_reward, reference=self.needs_reference)
        return own | ({"server": True} if self.for_server else {})

    def encode(self, row: Row, place: Place) -> list[Example]:
        if row.turns[-1].role == "assistant" and media_of([row.turns[-1]]):
            raise RowError("its last answer has an image, which a model cannot write")
        images = self.reader.read_all(row, place)
        turns = self.turns_to_encode(row, images)
        asked = before_the_answer(turns)
        reference = turns[-1].text if len(asked) < len(turns) else ""
        if self.has_reward:
            self._check_for_reward(row, reference)
            prompt = self.processing.encode(asked, images, generation_prompt=True).ids.tolist()
            sides: list[Turn] = []
            whole: list[list[int]] = []
        else:
            sides = [turns[-1], self._rejected(row, images)]
            prompt, whole = self._pair(list(asked), sides, images)
        room = room_after(prompt, self.max_length)
        fitted = [ids[:room] for ids in whole]
        if fitted and fitted[0] == fitted[1]:
            within = f" in the {room} tokens that fit (data.max_length)" * (fitted != whole)
            raise RowError(f"its chosen and rejected answers are the same{within}")
        example = reply_columns(prompt, images, whole, fitted) | {
            "target_ids": [],
            "answers": [side.text for side in sides],
            "answer_ids": fitted,
            "question": asked[-1].text,
            "answer": reference,
            "references": row.references,
        }
        if self.for_server:
            example["messages"] = as_messages(asked, self.system_prompt)
        return [example | self.judging.columns(row)]

    def _check_for_reward(self, row: Row, reference: str) -> None:
        if self.needs_reference:
            if not reference.strip():
                raise RowError("it does not end on an answer to score by")
            refuse_undesirable(row)
        if row.rejected:
            row.fields.pass_over(row.rejected_key)
            row.notes.add("with a reward, a pair's chosen answer is the reference, and no more")

    def _rejected(self, row: Row, images: list[StoredImage]) -> Turn:
        if not row.rejected:
            raise RowError(
                "it has no rejected answer. Give chosen and rejected, or set dpo.reward to make "
                f"the pairs. {row.fields.describe()}"
            )
        if media_of([row.rejected]):
            raise RowError("its rejected answer has an image, which a model cannot write")
        return self.turns_to_encode(replace(row, turns=(*row.turns[:-1], row.rejected)), images)[-1]

    def _pair(
        self, asked: list[Turn], sides: list[Turn], images: list[StoredImage]
    ) -> tuple[list[int], list[list[int]]]:
        """Each side is encoded after its prompt, so that the template treats it as in `sft`."""
        for name, side in zip(("chosen", "rejected"), sides, strict=True):
            if not (side.text.strip() or side.calls) or side.learned is False:
                raise RowError(f"its {name} answer is empty, or is marked as not learned")
        chosen, rejected = (self.processing.encode([*asked, side], images) for side in sides)
        spans = [_last_answer(own, len(asked)) for own in (chosen, rejected)]
        start = min(span.start for span in spans)
        # A token may join the header to one answer's first word, and not to the other's.
        start = int(np.cumprod(chosen.ids[:start] == rejected.ids[:start]).sum())
        answers = [
            own.ids[start : x.stop] for own, x in zip((chosen, rejected), spans, strict=True)
        ]
        return chosen.ids[:start].tolist(), [ids.tolist() for ids in answers]


def _last_answer(tokens: Conversation, turn: int) -> slice:
    places = np.flatnonzero(tokens.target & (tokens.turn == turn))
    return slice(int(places[0]), int(places[-1]) + 1)

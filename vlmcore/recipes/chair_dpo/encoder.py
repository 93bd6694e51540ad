"""A conversation as a prompt, with its true reply and any answers that come with it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import pyarrow as pa

from vlmcore.config.methods import MAX_ANSWERS
from vlmcore.data.cells import from_json
from vlmcore.data.examples import Example
from vlmcore.data.images import StoredImage, identities
from vlmcore.data.limits import MAX_TEXT_CHARACTERS
from vlmcore.data.prepare import Place
from vlmcore.data.rows import Row, Turn, images_of
from vlmcore.data.values import is_scalar, to_text
from vlmcore.errors import RowError
from vlmcore.hashing import digest, seed_from
from vlmcore.recipes.chair_dpo.objects import ObjectsFile
from vlmcore.steps.encoding import TEXTS, VisionEncoder, answer_ids, room_after
from vlmcore.steps.preference.encoder import REPLY_COLUMNS, reply_columns

_NUMBERED_ANSWER = re.compile(r"answer_(\d{1,3})")


@dataclass(frozen=True)
class ChairEncoder(VisionEncoder):
    """It also keeps each row's objects, or the keys under which they are detected."""

    needs_answer: ClassVar[bool] = False
    schema: ClassVar[pa.Schema] = pa.schema(
        [
            *REPLY_COLUMNS,
            ("image_keys", TEXTS),
            ("objects", TEXTS),  # empty until `detect`, unless a file gives them
            ("question", pa.string()),
            ("target", pa.string()),
        ]
    )

    seed: int
    objects: ObjectsFile | None
    needs_target: bool

    @property
    def description(self) -> dict[str, Any]:
        return self.described(
            "chair_dpo",
            version=1,
            seed=self.seed,
            objects=self.objects and self.objects.digest,
            needs_target=self.needs_target,
        )

    def encode(self, row: Row, place: Place) -> list[Example]:
        answers, images = _answers(row.fields), self.reader.read_all(row, place)
        if row.rejected:
            answers, row = _pair(row, row.rejected, answers), replace(row, turns=row.turns[:-1])
        row = replace(row, turns=self.turns_to_encode(row, images))
        last = self._last_turn(row, images, has_answers=bool(answers))
        asked = Row(row.turns[: last + 1])
        if not (images := images[: len(asked.images)]):
            raise RowError("it has no image, so there is nothing to judge its answers by")
        objects = self.objects.of(row.fields.get("id"), asked.images) if self.objects else []
        target = _reply(row, last) or _text(row.fields.get("target", ""), "its target")
        if self.needs_target and not target:
            raise RowError("it has no true reply or target, which chair_dpo.xe_weight needs")
        prompt = self.processing.encode(asked.turns, images, generation_prompt=True).ids.tolist()
        room = room_after(prompt, self.max_length)
        whole = [answer_ids(self.processing, target) if target else []]
        whole += [answer_ids(self.processing, answer) for answer in answers]
        fitted = [ids[:room] for ids in whole]
        given = [Turn("assistant", (answer,)) for answer in answers]
        row.notes.update(self.processing.format.chat.remarks(given))
        example = reply_columns(prompt, images, whole, fitted) | {
            "image_keys": list(map(digest, identities(images))),
            "objects": objects,
            "question": asked.turns[-1].text,
            "target": target,
            "target_ids": fitted[0],
            "answers": answers,
            "answer_ids": fitted[1:],
        }
        return [example]

    def _last_turn(self, row: Row, images: list[StoredImage], has_answers: bool) -> int:
        """The user turn that the prompt ends on. A choice depends on the row's content alone."""
        asks = [index for index, turn in enumerate(row.turns) if turn.role == "user"]
        if has_answers or row.turns[-1].role == "user":
            return asks[-1]
        choices = [i for i in asks if _reply(row, i) and Row(row.turns[: i + 1]).images] or asks[
            -1:
        ]
        content = [row.turns[index].text for index in asks], [image["digest"] for image in images]
        return choices[seed_from(self.seed, *content) % len(choices)]


def _reply(row: Row, question: int) -> str:
    following = row.turns[question + 1 : question + 2]
    replies = [turn for turn in following if turn.role == "assistant" and turn.is_learned]
    if not all(turn.is_plain for turn in replies):
        raise RowError(f"turn {question + 2} must be text alone to serve as a true reply")
    return "".join(turn.text for turn in replies).strip()


def _pair(row: Row, rejected: Turn, other_answers: list[str]) -> list[str]:
    sides = row.turns[-1], rejected
    if other_answers:
        raise RowError("it has both a preference pair and answers. Keep one.")
    if not all(side.is_plain for side in sides) or images_of(sides):
        raise RowError("its chosen and rejected answers must be text alone")
    row.notes.add("a pair's two answers are ranked by their CHAIR scores, whichever was chosen")
    return [side.text.strip() for side in sides]


def _answers(fields: Mapping[str, Any]) -> list[str]:
    """From an `answers` list, or from `answer_1`, `answer_2` and so on."""
    numbered = {int(m[1]): fields[key] for key in fields if (m := _NUMBERED_ANSWER.fullmatch(key))}
    given = [numbered[number] for number in sorted(numbered)]
    while given[-1:] == [""] and (len(given) > 2 or not any(given)):  # a table's empty cells
        given.pop()
    if listed := fields.get("answers"):
        if given:
            raise RowError("it has both answers and answer_1. Keep one.")
        given = from_json(listed) if isinstance(listed, str) else listed
    if not isinstance(given, list):
        raise RowError("its answers are not a list of texts")
    if len(given) == 1 or len(given) > MAX_ANSWERS:
        raise RowError(f"a preference needs 2 to {MAX_ANSWERS} answers, and it has {len(given)}")
    return [_text(answer, f"its answer {number}") for number, answer in enumerate(given, 1)]


def _text(value: Any, what: str) -> str:
    if not is_scalar(value):
        raise RowError(f"{what} is not text")
    text = to_text(value, what).strip()
    if len(text) > MAX_TEXT_CHARACTERS:
        raise RowError(f"{what} is past the limit of {MAX_TEXT_CHARACTERS:,} characters")
    return text

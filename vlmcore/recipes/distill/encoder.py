"""A row as the student reads it and as the teacher does, each by its own processor."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from vlmcore.config.data import Data
from vlmcore.data.examples import Example, Examples, origin
from vlmcore.data.images import identities
from vlmcore.data.prepare import Place
from vlmcore.data.rows import Row, media_of
from vlmcore.errors import RowError
from vlmcore.hashing import digest
from vlmcore.models.processing.text import TextProcessing
from vlmcore.steps.answerer import before_the_answer
from vlmcore.steps.encoding import answer_ids, room_after
from vlmcore.steps.imitation.encoder import SftEncoder
from vlmcore.steps.server import as_messages
from vlmcore.store.tables import Table, Value

TEXT_ALONE = "To learn the teacher's text alone, set distill.answers: teacher and distill.top_k: 0."
# The teacher has its own of each, named `teacher_...`.
_OF_EACH = {"key": pa.string(), "tokens": pa.int32()}
_OF_EACH |= {x: SftEncoder.schema.field(x).type for x in ("input_ids", "target", "images")}
_OF_EACH["prompt_length"] = pa.int32()


def as_teacher(rows: Examples) -> Examples:
    return rows.aliased(**{name: f"teacher_{name}" for name in _OF_EACH})


def teachers_row(row: Example) -> Example:
    return {name: row[f"teacher_{name}"] for name in _OF_EACH}


@dataclass(frozen=True)
class DistillEncoder:
    """Where the teacher writes the answers, a row is a prompt until it has done so."""

    needs_question: ClassVar[bool] = True
    schema: ClassVar[pa.Schema] = pa.schema(
        [
            *SftEncoder.schema,
            *((f"teacher_{name}", kind) for name, kind in _OF_EACH.items()),
            ("prompt_key", pa.string()),  # of the teacher's last answer
            ("messages", pa.large_string()),  # for a server
        ]
    )

    student: SftEncoder
    teacher: SftEncoder | None
    needs_answer: bool
    for_server: bool
    system_prompt: str | None  # which a server must be sent. A template has it already.

    @property
    def takes_images(self) -> bool:
        return all(own.takes_images for own in (self.student, self.teacher) if own)

    @property
    def takes_videos(self) -> bool:
        both = (own.takes_videos for own in (self.student, self.teacher) if own)
        return all(both) and not self.for_server

    @property
    def description(self) -> dict[str, Any]:
        own = {"recipe": "distill", "needs_answer": self.needs_answer, "server": self.for_server}
        own["teacher"] = self.teacher and self.teacher.description
        return self.student.description | own

    def reading(self, data: Data) -> Self:
        teacher = self.teacher and self.teacher.reading(data)
        return replace(self, student=self.student.reading(data), teacher=teacher)

    def encode(self, row: Row, place: Place) -> list[Example]:
        read = _whole if self.needs_answer else _prompt
        example = read(self.student, row, place)
        try:
            taught = read(self.teacher, row, place) if self.teacher else example
        except RowError as error:
            raise RowError(f"as the teacher reads it, {error}") from None
        if self.needs_answer:
            example = self._agreeing(example, taught)
        asked = taught["input_ids"][: taught["prompt_length"]]
        example["prompt_key"] = digest([asked, identities(taught["images"])])
        if self.for_server:
            turns = self.student.turns_to_encode(row, example["images"])
            example["messages"] = as_messages(before_the_answer(turns), self.system_prompt)
            example["prompt_key"] = digest(
                [example["messages"], [x["digest"] for x in example["images"]]]
            )
        example["identity"] = digest([example["key"], taught["key"]])
        return [example | {f"teacher_{name}": taught[name] for name in _OF_EACH}]

    def _agreeing(self, example: Example, taught: Example) -> Example:
        """Either may have been cut sooner. The teacher's row stays whole, for other students."""
        own, others = (np.array(x["input_ids"])[x["target"]] for x in (example, taught))
        count, is_cut = min(len(own), len(others)), example["cut"] or taught["cut"]
        if (own[:count] != others[:count]).any() or (len(own) != len(others) and not is_cut):
            raise RowError(f"the two models' templates give its answers other tokens. {TEXT_ALONE}")
        beyond = np.flatnonzero(example["target"])[count:]
        if not len(beyond):
            return example
        target = [flag and place < beyond[0] for place, flag in enumerate(example["target"])]
        key = digest([example["key"], count])
        return example | {"key": key, "target": list(map(bool, target)), "cut": True}


def _whole(encoder: SftEncoder, row: Row, place: Place) -> Example:
    [example] = encoder.encode(row, place)
    return example


def _prompt(encoder: SftEncoder, row: Row, place: Place) -> Example:
    """The row's own last answer, if it has one, is what the held-out rows are scored by."""
    if row.turns[-1].role == "assistant" and media_of(row.turns[-1:]):
        raise RowError("its last answer has an image, which a model cannot write")
    if row.rejected:
        row.fields.pass_over(row.rejected_key)
    images = encoder.reader.read_all(row, place)
    asked = before_the_answer(turns := encoder.turns_to_encode(row, images))
    if has_answer := len(asked) < len(turns):
        row.notes.add("the teacher's answer is learned in place of the row's own last one")
    ids = encoder.processing.encode(asked, images, generation_prompt=True).ids.tolist()
    room_after(ids, encoder.max_length)
    return {
        "key": digest([ids, identities(images)]),
        "tokens": len(ids),
        "cut": False,
        "input_ids": ids,
        "target": [False] * len(ids),
        "images": images,
        "prompt_length": len(ids),
        "question": asked[-1].text,
        "answer": turns[-1].text if has_answer else "",
        "references": row.references,
        **encoder.judging.columns(row),
    }


def written_ids(value: Value, processing: TextProcessing, shares_tokens: bool) -> list[int]:
    """A stored answer in the student's tokens."""
    if not value["answer"]:
        raise RowError("it is empty")
    if shares_tokens and "ids" in value:  # a server gives none
        return value["ids"]
    return answer_ids(processing, value["answer"], value["cut"])


def with_written_answers(
    rows: Examples, answers: Table, ids_of: Callable[[Value], list[int]], limits: tuple[int, int]
) -> tuple[Examples, list[str]]:
    """Prompts with the teacher's stored answers, and why any row is left out.

    `limits` are the student's and the teacher's.
    """
    names = ("key", "input_ids", "teacher_key", "teacher_input_ids", "prompt_key")
    columns: dict[str, list[Any]] = {}
    left_out = {}
    for index, read in enumerate(zip(*map(rows.column, names), strict=True)):
        own_key, own, key, prompt, asked = read
        try:
            whole = ids_of(value := answers[asked])
        except RowError as error:
            left_out[index] = f"{origin(rows[index])}: {error}"
            continue
        taught = whole[: limits[1] - len(prompt)]
        learned = taught[: limits[0] - len(own)]
        row = _continued(own_key, own, learned) | {"cut": value["cut"] or learned != whole}
        row |= {f"teacher_{name}": x for name, x in _continued(key, prompt, taught).items()}
        row["identity"] = digest([row["key"], row["teacher_key"]])
        for name, found in row.items():
            columns.setdefault(name, []).append(found)
    kept = rows.where(index not in left_out for index in range(len(rows)))
    return kept.with_columns(**columns), [*left_out.values()]


def _continued(key: str, prompt: np.ndarray, answer: list[int]) -> Example:
    ids = np.concatenate([prompt, answer], dtype=np.int32)
    own = {"input_ids": ids, "target": np.arange(len(ids)) >= len(prompt), "tokens": len(ids)}
    return own | {"key": digest([key, answer])}

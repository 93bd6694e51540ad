"""A row as a prompt for each of several models, or as a prediction that was made before."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import pyarrow as pa

from vlmcore.config.data import Data
from vlmcore.data.examples import COMMON_COLUMNS, Example, Examples
from vlmcore.data.images import IMAGES_TYPE, ImageReader
from vlmcore.data.latent_tags import without_tags
from vlmcore.data.layouts.unread import refuse_undesirable
from vlmcore.data.prepare import Place
from vlmcore.data.rows import Row, Turn
from vlmcore.data.values import to_flag, to_text
from vlmcore.data.writing import as_json
from vlmcore.data.written_boxes import written_in
from vlmcore.errors import RowError
from vlmcore.evaluation.judging import JUDGED_COLUMNS, Judging
from vlmcore.hashing import digest, digest_bytes
from vlmcore.steps.answerer import Answerer, asking, before_the_answer
from vlmcore.steps.encoding import note_own_function
from vlmcore.steps.served import MESSAGES, ServerAnswerer

PREDICTION = "prediction"
CUT = "prediction_cut"
UNITS = "prediction_units"  # marks one whose boxes count in its model's units
_OWN_COLUMNS = [
    *(("prompt_ids", pa.list_(pa.int32())), ("images", IMAGES_TYPE), (PREDICTION, pa.string())),
    *JUDGED_COLUMNS,
]
# The first model's have these names, and a later one's end in its number.
_OF_EACH_MODEL = ("key", "tokens", "prompt_ids", "images", "answer")


def as_read_by(number: int, rows: Examples) -> Examples:
    """The rows with the columns of a model, counted from 0, under the plain names."""
    return rows.aliased(**{name: f"{name}_{number}" for name in _OF_EACH_MODEL if number})


@dataclass(frozen=True)
class PromptEncoder:
    """A row that one model cannot read is rejected for all, so that they answer the same rows."""

    answerers: Sequence[Answerer]
    judging: Judging
    needs_answer: bool
    reader: ImageReader | None = None  # under a judge, which sees the images even if no model does
    boxes: str | None = None  # `data.boxes`

    @property
    def takes_images(self) -> bool:
        return all(answerer.takes_images for answerer in self.answerers)

    @property
    def takes_videos(self) -> bool:
        return all(answerer.takes_videos for answerer in self.answerers)

    @property
    def needs_question(self) -> bool:
        return bool(self.answerers)

    @property
    def schema(self) -> pa.Schema:
        types, later = dict([*COMMON_COLUMNS, *_OWN_COLUMNS]), range(1, len(self.answerers))
        more = [(f"{name}_{number}", types[name]) for number in later for name in _OF_EACH_MODEL]
        more += [MESSAGES] * any(isinstance(own, ServerAnswerer) for own in self.answerers)
        return pa.schema([*_OWN_COLUMNS, *(more if self.answerers else [(CUT, pa.bool_())])])

    @property
    def description(self) -> dict[str, Any]:
        version = 1 if self.answerers else 3
        own = {"recipe": "answering", "version": version, "needs_answer": self.needs_answer}
        own |= {"images": vars(self.reader)} if self.reader else {}
        return own | {"models": [a.description for a in self.answerers]} | self.judging.description

    def reading(self, data: Data) -> Self:
        return replace(self, boxes=data.boxes)

    def encode(self, row: Row, place: Place) -> list[Example]:
        row = replace(row, turns=self._with_plain_reference(row))
        is_scored = self.needs_answer or self.judging.keeps_record or self.reader
        if not (is_scored or written_in(before_the_answer(row.turns))):
            row = replace(row, box_units=None, box_signs={})  # nothing reads its answer's boxes
        if not self.answerers and row.fields.get(UNITS, None) and self.boxes != "as_written":
            raise RowError(
                "its prediction's boxes count in its model's units. Name that model, whose stored "
                "answers then serve, or set data.boxes to as_written if the references count so too"
            )
        first, *others = [a.prompt(row, place) for a in self.answerers] or [_predicted(row)]
        note_own_function(row, self.judging)
        if self.reader and not self.answerers:
            first["images"] = self.reader.read_all(row, place)
        example = first | self.judging.columns(row)
        for number, prompt in enumerate(others, 1):
            example |= {f"{name}_{number}": prompt[name] for name in _OF_EACH_MODEL}
            example |= {"messages": prompt["messages"]} if "messages" in prompt else {}
        example["identity"] = digest([first["key"], first["answer"]])
        example["question"] = before_the_answer(row.turns)[-1].text
        return [example | {"references": row.references, "cut": False}]

    def _with_plain_reference(self, row: Row) -> tuple[Turn, ...]:
        """The last answer is no part of the prompt, so only its text is kept."""
        *earlier, last = row.turns
        text = without_tags(last.text) if last.role == "assistant" else ""
        if self.needs_answer:
            if last.calls:
                raise RowError("its answer is a tool call, which only a metric of your own scores")
            if not text.strip() or last.learned is False:
                raise RowError("it does not end on an answer to score by")
            refuse_undesirable(row)
        if row.rejected:
            row.fields.pass_over(row.rejected_key)
        return (*earlier, Turn("assistant", (text,))) if last.role == "assistant" else row.turns


def _predicted(row: Row) -> Example:
    """Its images only tell which rows go together, so they are not opened."""
    if PREDICTION not in row.fields.names:
        raise RowError(f"it has no {PREDICTION}, and no model is given. {row.fields.describe()}")
    value = row.fields.get(PREDICTION, "")
    text = as_json(value) if isinstance(value, list | dict | bool) else value
    names = [x.source[0].source if isinstance(x.source, tuple) else x.source for x in row.media]
    images: list[Any] = [
        {"digest": digest(x) if isinstance(x, str) else digest_bytes(x), "width": 0, "height": 0}
        | {"path": x if isinstance(x, str) and len(x) < 1000 else None}
        for x in names
    ]
    is_cut = to_flag(row.fields.get(CUT))
    own = {PREDICTION: to_text(text, f"its {PREDICTION}"), CUT: is_cut or None}
    return asking(row.turns, [], images) | own

"""What the encoders of causal models share."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import pyarrow as pa

from vlmcore.config.data import Data
from vlmcore.data.box_units import Sign
from vlmcore.data.boxes import with_boxes
from vlmcore.data.images import ImageReader, StoredImage
from vlmcore.data.layouts.unread import refuse_undesirable
from vlmcore.data.rows import Row, Turn
from vlmcore.errors import RowError
from vlmcore.evaluation.judging import Judging
from vlmcore.models.processing.text import TextProcessing

IDS, TEXTS = pa.list_(pa.int32()), pa.list_(pa.large_string())


@dataclass(frozen=True)
class VisionEncoder:
    """What turns a row into a causal model's tokens and images."""

    reads_videos: ClassVar[bool] = False  # where the model does
    needs_question: ClassVar[bool] = True

    processing: TextProcessing
    fingerprint: str
    reader: ImageReader
    max_length: int
    boxes: str | None = field(default=None, kw_only=True)  # `data.boxes`
    judging: Judging = field(default=Judging(), kw_only=True)

    @property
    def takes_images(self) -> bool:
        return self.processing.takes_images

    @property
    def takes_videos(self) -> bool:
        return self.reads_videos and self.processing.takes_videos

    def reading(self, data: Data) -> Self:
        processing = self.processing
        if data.keep_tokens:
            processing = processing.keeping(data.keep_tokens)
        return replace(self, processing=processing, boxes=data.boxes)

    def described(self, recipe: str, version: int, **own: Any) -> dict[str, Any]:
        """All that determines the prepared rows, besides the files."""
        shared = {"processing": self.fingerprint, "max_length": self.max_length}
        shared |= self.judging.description
        return {"recipe": recipe, "version": version, **shared, **own, **vars(self.reader)}

    def turns_to_encode(self, row: Row, images: list[StoredImage]) -> tuple[Turn, ...]:
        """The row's turns, with its boxes as the model writes them."""
        row.notes.update(self.processing.format.chat.remarks(row.turns))
        turns = with_boxes(row, images, self.processing.box_convention, self.boxes)
        note_own_function(row, self.judging)
        return turns


def note_own_function(row: Row, judging: Judging) -> None:
    """It would set an answer in the model's units against boxes in the file's."""
    if judging.keeps_record and row.box_signs:
        row.box_signs[Sign.SEEN_AS_WRITTEN] = "a box"


def require_something_to_imitate(row: Row, may_have_blanks: bool = False) -> None:
    """The checks of a recipe that learns a row's answers as they are, and its notes."""
    answers = [turn for turn in row.turns if turn.role == "assistant"]
    if not answers:
        raise RowError("it has no assistant turn")
    if not (learned := [turn for turn in answers if turn.is_learned]):
        raise RowError("none of its answers is marked as learned")
    filled = [bool(turn.text.strip() or turn.calls) for turn in learned]
    if not (any(filled) if may_have_blanks else all(filled)):
        raise RowError("its answer is empty")
    refuse_undesirable(row)
    if not row.turns[-1].is_learned:
        row.notes.add("the turns after the last answer that is learned are left out")
    if row.rejected:
        row.fields.pass_over(row.rejected_key)
        row.notes.add("of a preference pair, this recipe learns the chosen answer alone")


def answer_ids(processing: TextProcessing, text: str, is_cut: bool = False) -> list[int]:
    """The tokens that follow a prompt when the assistant says `text`, with any end token."""
    tokens = processing.encode([Turn("user", ("?",)), Turn("assistant", (text,))], [])
    ids = tokens.ids[tokens.target].tolist()
    return ids[:-1] if is_cut and len(ids) > 1 else ids


def room_after(prompt: list[int], max_length: int) -> int:
    if len(prompt) >= max_length:
        raise RowError(
            f"its prompt has {len(prompt)} tokens, so no part of an answer fits in "
            f"{max_length} (data.max_length, or the model's limit)"
        )
    return max_length - len(prompt)

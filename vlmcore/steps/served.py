"""A model behind a server, wherever a local one only answers."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from vlmcore.config.data import Data
from vlmcore.data.boxes import with_boxes
from vlmcore.data.examples import Example
from vlmcore.data.images import ImageReader
from vlmcore.data.prepare import Place
from vlmcore.data.rows import Row
from vlmcore.errors import RowError
from vlmcore.hashing import digest
from vlmcore.steps.answerer import Answerer, VisionAnswerer, asking, before_the_answer
from vlmcore.steps.server import ServerAnswers, as_messages
from vlmcore.store.tables import Value

MESSAGES = ("messages", pa.large_string())


@dataclass(frozen=True)
class ServerAnswerer(Answerer):
    """A prompt is its turns as they are, since the server has the template."""

    answers: ServerAnswers
    data: Data
    system_prompt: str | None = field(default=None, kw_only=True)
    like: VisionAnswerer | None = field(default=None, kw_only=True)  # whose units its boxes have

    @property
    def takes_images(self) -> bool:
        return True

    @property
    def description(self) -> dict[str, Any]:
        own = {"server": 1, "system_prompt": self.system_prompt, **vars(self._reader)}
        return own | ({"like": self.like.description} if self.like else {})

    def prompt(self, row: Row, place: Place) -> Example:
        images = self._reader.read_all(row, place)
        if encoder := self.like and self.like.encoder:
            turns = encoder.turns_to_encode(row, encoder.reader.read_all(row, place))
        else:
            turns = with_boxes(row, images, None, self.data.boxes)
        messages = as_messages(before_the_answer(turns), self.system_prompt)
        key = digest([messages, [image["digest"] for image in images]])
        return asking(turns, [], images) | {"key": key, "tokens": 1, "messages": messages}

    def preview(self, ids: Sequence[int]) -> str:
        return ""

    def room(self, prompt_length: int) -> int:
        return self.length

    def collate(self, rows: list[Example]) -> None:
        return None

    def compute_pack(self, model: Any, rows: list[Example], collated: None) -> list[Value]:
        return [*_raising(self.answers.each(rows))]

    def compute(self, model: Any, examples: Sequence[Example], pack_tokens: int) -> list[Value]:
        """The server gives an answer all the room that it has."""
        return self.compute_pack(model, list(examples), None)

    @property
    def _reader(self) -> ImageReader:
        data = self.data
        return ImageReader(data.image_root, data.allow_urls, 1, tuple(data.image_prefix))


def _raising(values: Iterable[Value | RowError]) -> Iterator[Value]:
    for value in values:
        if isinstance(value, RowError):
            raise value
        yield value

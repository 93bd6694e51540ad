"""The one row type that every file format is read into."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from vlmcore.data.box_units import BoxUnits
from vlmcore.data.fields import Fields

Role = Literal["system", "user", "assistant", "tool"]
IsHeader = Callable[[Sequence[str]], bool]
"""Whether a table's column names, or an object's keys, make up a row."""


@dataclass(frozen=True)
class Image:
    """An image as a row names it: a path, an address, a data URI or base64, or the file's bytes."""

    source: str | bytes


@dataclass(frozen=True)
class Video:
    """A video as a row names it: a file, named as an image would be, or its frames."""

    source: str | bytes | tuple[Image, ...]


@dataclass(frozen=True)
class Markup:
    """Text that a recipe adds, in which control tokens count as tokens."""

    text: str


class Context(str):
    """Text that is no target, in a turn that is otherwise learned."""


Part = str | Image | Video | Markup


@dataclass(frozen=True)
class ToolCall:
    """A function that an assistant's turn calls."""

    name: str
    arguments: str | dict[str, Any]  # as the row gives them: an object, or its JSON
    id: str | None = None


@dataclass(frozen=True)
class Turn:
    """What one speaker says: text, images and videos."""

    role: Role
    parts: tuple[Part, ...]
    learned: bool | None = None  # None is the rule: the assistant's turns and no others
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    answers_call: tuple[tuple[str, str], ...] = ()  # a tool result's `name` and `tool_call_id`
    tools: tuple[dict[str, Any], ...] = ()  # on the first turn, so that every prefix has them

    @property
    def text(self) -> str:
        return "".join([part for part in self.parts if isinstance(part, str)])

    @property
    def is_learned(self) -> bool:
        return self.role == "assistant" if self.learned is None else self.learned

    @property
    def is_plain(self) -> bool:
        """Whether all that it says is in its parts, and they are learned alike."""
        return not (self.reasoning or self.calls or Context in map(type, self.parts))


@dataclass(frozen=True)
class Box:
    """Two corners, or one point, in one of the row's images."""

    coordinates: tuple[float, ...]  # x and y in turn
    image: int = 0
    scale: float | None = None  # what stands for the image's whole side; None means pixels


@dataclass(frozen=True)
class Objects:
    """What fills a row's `<ref-object>` and `<bbox>` tags, in order."""

    names: tuple[str, ...]
    boxes: tuple[Box, ...]


@dataclass(frozen=True)
class Row:
    """A conversation, with the fields that it was read from."""

    turns: tuple[Turn, ...]
    fields: Fields = field(default_factory=lambda: Fields({}))  # for a recipe's own keys
    record: dict[str, Any] = field(default_factory=dict)  # as its file has it
    layout: str = ""
    label_key: str = "label"
    references: tuple[str, ...] = ()  # all right answers, with repeats, if they differ
    rejected: Turn | None = None  # of a preference pair, whose chosen answer is the last turn
    rejected_key: str = "rejected"
    objects: Objects | None = None
    box_units: BoxUnits | None = None
    box_signs: dict[str, str] = field(default_factory=dict)  # of its units, each with its box
    notes: set[str] = field(default_factory=set)  # what the report should say about its reading

    @property
    def images(self) -> list[Image]:
        return images_of(self.turns)

    @property
    def media(self) -> list[Image | Video]:
        return media_of(self.turns)


def media_of(turns: Sequence[Turn]) -> list[Image | Video]:
    return [part for turn in turns for part in turn.parts if isinstance(part, Image | Video)]


def images_of(turns: Sequence[Turn]) -> list[Image]:
    return [part for turn in turns for part in turn.parts if isinstance(part, Image)]

"""The one row type that every file format is read into."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Role = Literal["system", "user", "assistant"]
IsHeader = Callable[[Sequence[str]], bool]
"""Whether a table's column names, or an object's keys, make up a row."""


def normal(key: Any) -> str:
    """A key, role or column name as it is compared."""
    return str(key).strip().lower()


@dataclass(frozen=True)
class Image:
    """An image as a row names it: a path, an address or a data URI, or the file's bytes."""

    source: str | bytes


@dataclass(frozen=True)
class Markup:
    """Text that a recipe adds, in which control tokens count as tokens."""

    text: str


Part = str | Image | Markup


@dataclass(frozen=True)
class Turn:
    role: Role
    parts: tuple[Part, ...]

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))


@dataclass(frozen=True)
class Row:
    turns: tuple[Turn, ...]
    fields: Mapping[str, Any] = field(default_factory=dict)  # every key as read, in lower case

    @property
    def images(self) -> list[Image]:
        return [part for turn in self.turns for part in turn.parts if isinstance(part, Image)]

"""Which settings affect stored values, and how they enter keys.

Every field declares its effect, as in `beta: Keyed[float]`. A declaration on a field that holds a
section stands for all that the section leaves undeclared.

Keys are made of resolved values. A setting is left out only at its value in `frozen.py`.
"""

from collections.abc import Iterator, Mapping
from enum import Enum, auto
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from vlmcore.config.frozen import FROZEN

T = TypeVar("T")


class Effect(Enum):
    """What changing a setting must compute again."""

    KEYED = auto()
    INDIRECT = auto()
    INERT = auto()


Keyed = Annotated[T, Effect.KEYED]
"""It affects values, and `keyed` puts it in the key of what its section determines."""
Indirect = Annotated[T, Effect.INDIRECT]
"""It affects values through what is made of it: rows, fingerprints or a table's own `settings`."""
Inert = Annotated[T, Effect.INERT]
"""It changes no stored value."""


def effect_of(section: type[BaseModel], name: str) -> Effect | None:
    """A subclass that gives a field another default need not declare it again."""
    marks = (mark for _, field in _declarations(section, name) for mark in field.metadata)
    return next((mark for mark in marks if isinstance(mark, Effect)), None)


def keyed(section: BaseModel, prefix: str = "") -> dict[str, Any]:
    """The section's `Keyed` settings, by their dotted names."""
    return flatten(_dump(section, {Effect.KEYED, None}), prefix)


def lasting(section: BaseModel) -> dict[str, Any]:
    """All the section's settings, as a dump that new settings leave alone."""
    return _dump(section, {*Effect, None})


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """`{"train": {"epochs": 1}}` as `{"train.epochs": 1}`."""
    flat = {}
    for key, value in settings.items():
        if isinstance(value, Mapping) and value:
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def frozen_values(section: type[BaseModel]) -> dict[str, Any]:
    """The value at which each of its settings is left out, if there is one."""
    found = {}
    for name in section.model_fields:
        *_, (owner, field) = _declarations(section, name)
        if owner.__module__.startswith("vlmcore."):
            if name in (own := FROZEN.get(owner.__name__, {})):
                found[name] = own[name]
        elif not field.is_required():  # an installed recipe's keys hold its code, defaults and all
            found[name] = to_jsonable_python(field.get_default(call_default_factory=True))
    return found


def _dump(section: BaseModel, effects: set[Effect | None]) -> dict[str, Any]:
    found, frozen = {}, frozen_values(type(section))
    for name, dumped in section.model_dump(mode="json").items():
        value = getattr(section, name)
        if frozen.get(name, ...) == dumped or effect_of(type(section), name) not in effects:
            continue
        if not isinstance(value, BaseModel):
            found[name] = dumped
        elif inner := _dump(value, effects):
            found[name] = inner
    return found


def _declarations(section: type[BaseModel], name: str) -> Iterator[tuple[type, FieldInfo]]:
    """The field in each class that has it, from `section` to the first that declared it."""
    for base in section.__mro__:
        if field := getattr(base, "model_fields", {}).get(name):
            yield base, field

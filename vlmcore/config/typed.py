"""Reading a typed value by the type of its setting."""

from collections.abc import Iterator
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import AliasChoices, BaseModel

from vlmcore.config.yaml_text import Scalar


def section_of(annotation: Any, of_items: bool = False) -> type[BaseModel] | None:
    """The section class that a field holds, if it holds one."""
    kinds = (kind for kind in _members(annotation, of_items) if isinstance(kind, type))
    return next((kind for kind in kinds if issubclass(kind, BaseModel)), None)


def annotation_at(annotation: Any, key: str) -> Any:
    """The type of what lies under `key`, which is `Any` for an unknown one."""
    if section := section_of(annotation):
        for name, field in section.model_fields.items():
            alias = field.validation_alias
            if key == name or (isinstance(alias, AliasChoices) and key in alias.choices):
                return field.annotation
        return Any
    mappings = (kind for kind in _members(annotation) if get_origin(kind) is dict)
    # A list's item may be a mapping that a validator takes apart, as in {path: a.csv, weight: 2}.
    return next((get_args(kind)[1] for kind in mappings), annotation)


def is_text(annotation: Any) -> bool:
    """Whether it takes one text, and no list or section."""
    return set(_members(annotation)) - {type(None)} == {str}


def as_meant(value: Any, annotation: Any) -> Any:
    """Text stays as it was typed, and a choice such as `ZeRO2` can mean only one thing."""
    if isinstance(value, dict):
        named = ((as_meant(key, str), inner) for key, inner in value.items())
        return {key: as_meant(inner, annotation_at(annotation, key)) for key, inner in named}
    if isinstance(value, list):
        item = section_of(annotation, of_items=True) or annotation
        return [as_meant(own, item if isinstance(own, dict) else annotation) for own in value]
    kinds = [*_members(annotation, of_items=True)]
    if isinstance(value, Scalar):
        return value.text if str in kinds and type(value.value) not in kinds else value.value
    choices = [x for kind in kinds if get_origin(kind) is Literal for x in get_args(kind)]
    return as_choice(value, choices) if isinstance(value, str) else value


def as_choice(value: Any, choices: Any) -> Any:
    typed = str(value).strip().lower().replace("-", "_")
    return next((choice for choice in choices if choice == typed), value)


def _members(annotation: Any, of_items: bool = False) -> Iterator[Any]:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType) or (of_items and origin is list):
        for member in arguments:
            yield from _members(member, of_items)
    elif origin is Annotated:
        yield from _members(arguments[0], of_items)
    else:
        yield annotation
